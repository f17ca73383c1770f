//! Counts the rows of a Parquet file by decoding all of it.
//!
//! Run it with `cargo run --release --manifest-path examples/parquet/Cargo.toml -- FILE`.

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use readstream::{BoxError, StreamOptions};
use readstream_parquet::{FileReader, scan};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let path = std::env::args_os().nth(1).ok_or("usage: readstream-parquet FILE")?;
    let mut file = FileReader::open(path.as_ref(), StreamOptions::new())?;
    let metadata = ArrowReaderMetadata::load_async(&mut file, ArrowReaderOptions::new()).await?;
    let decoder = ParquetPushDecoderBuilder::new_with_metadata(metadata).build()?;

    let mut rows = 0;
    scan(&file, decoder, |batch| rows += batch.num_rows()).await?;
    println!("{rows} rows");
    Ok(())
}
