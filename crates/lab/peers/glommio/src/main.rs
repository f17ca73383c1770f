//! `glommio-peer FILE MAX_GAP`: reads the 8 kB blocks whose numbers are on standard input, with
//! glommio's `read_many`. Prints the nanoseconds that this took, and the sum of the pages' first words.

use std::error::Error;
use std::time::Instant;
use std::{env, io};

use futures_lite::{StreamExt, stream};
use glommio::LocalExecutorBuilder;
use glommio::io::{DmaFile, MergedBufferLimit, ReadAmplificationLimit};
use std::rc::Rc;

const BLOCK_SIZE: usize = 8192;

async fn read(file: &Rc<DmaFile>, blocks: &[u64], max_gap: usize) -> Result<u64, Box<dyn Error>> {
    let ranges: Vec<_> =
        blocks.iter().map(|block| (block * BLOCK_SIZE as u64, BLOCK_SIZE)).collect();
    let gaps = match max_gap {
        0 => ReadAmplificationLimit::NoAmplification,
        bytes => ReadAmplificationLimit::Custom(bytes),
    };
    let mut pages =
        file.read_many(stream::iter(ranges), MergedBufferLimit::DeviceMaxSingleRequest, gaps);
    let mut sum = 0;
    while let Some(page) = pages.next().await {
        sum += u64::from_le_bytes(page?.1[..8].try_into()?);
    }
    Ok(sum)
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, max_gap] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: glommio-peer FILE MAX_GAP".into());
    };
    let max_gap = max_gap.parse()?;
    let blocks: Vec<u64> =
        io::read_to_string(io::stdin())?.lines().map(str::parse).collect::<Result<_, _>>()?;
    LocalExecutorBuilder::default().make()?.run(async {
        let file = Rc::new(DmaFile::open(path).await?);
        // The other cells run in a process whose memory has been used before, so this one warms up.
        read(&file, &blocks[..blocks.len() / 8], max_gap).await?;
        let began = Instant::now();
        let sum = read(&file, &blocks, max_gap).await?;
        println!("{} {sum}", began.elapsed().as_nanos());
        Ok(())
    })
}
