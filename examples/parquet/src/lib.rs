//! Two ways to read Parquet through `readstream`.
//!
//! [`FileReader`] fits wherever the parquet crate takes an [`AsyncFileReader`]. [`scan`] is faster on
//! cold data, because it reads the next row groups while the current one is decoded.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parquet::DecodeResult;
use parquet::arrow::arrow_reader::ArrowReaderOptions;
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::push_decoder::{ParquetPushDecoder, PlannedRange};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataReader};
use readstream::{FileId, FileStorage, StreamOptions};

#[derive(Clone, Debug)]
pub struct FileReader {
    storage: Arc<FileStorage>,
    options: StreamOptions,
}

impl FileReader {
    pub fn open(path: &Path, options: StreamOptions) -> io::Result<Self> {
        let storage = Arc::new(FileStorage::default());
        storage.add(path)?;
        Ok(Self { storage, options })
    }
}

fn external(error: readstream::Error) -> ParquetError {
    ParquetError::External(error.into())
}

impl AsyncFileReader for FileReader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        let bytes = self.options.read_range_async(self.storage.clone(), range);
        Box::pin(async { bytes.await.map_err(external) })
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        let bytes = self.options.read_ranges_async(self.storage.clone(), ranges);
        Box::pin(async { bytes.await.map_err(external) })
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        let len = self.storage.byte_count(FileId(0));
        let reader = ParquetMetaDataReader::new().with_arrow_reader_options(options);
        Box::pin(async move { reader.load_and_finish(self, len).await.map(Arc::new) })
    }
}

/// Passes each batch of `decoder` to `consume`. One stream reads all the ranges of the scan.
pub async fn scan(
    file: &FileReader,
    mut decoder: ParquetPushDecoder,
    mut consume: impl FnMut(RecordBatch),
) -> Result<()> {
    // The plan lists pages. The decoder may ask for a whole column chunk, so join adjacent pages.
    let mut plan: Vec<PlannedRange> = decoder.scan_plan().collect();
    plan.chunk_by_mut(|a, b| a.row_group == b.row_group)
        .for_each(|row_group| row_group.sort_by_key(|page| page.range.start));
    plan.dedup_by(|next, run| {
        let joins = (next.column, next.range.start) == (run.column, run.range.end)
            && next.row_group == run.row_group;
        run.range.end = if joins { next.range.end } else { run.range.end };
        joins
    });

    let mut row_groups = plan.chunk_by(|a, b| a.row_group == b.row_group);

    // The decoder needs a whole row group at once, so the stream must be able to read one ahead.
    let sizes = row_groups.clone().map(|runs| runs.iter().map(PlannedRange::len).sum::<u64>());
    let memory_limit = (sizes.max().unwrap_or(0) as usize / 4 * 5).max(8 << 20);
    let (options, storage) =
        (file.options.clone().memory_limit(memory_limit), file.storage.clone());
    let ranges: Vec<_> = plan.iter().map(|run| run.range.clone()).collect();
    let mut stream =
        options.full_scan(true).open_ranges_async(storage, ranges).map_err(external)?;
    loop {
        match decoder.try_next_reader()? {
            DecodeResult::NeedsData(ranges) => {
                let unplanned = || ParquetError::General(format!("{ranges:?} are not in the plan"));
                for run in row_groups.next().ok_or_else(unplanned)? {
                    let bytes = stream.next_range().await.map_err(external)?;
                    decoder.push_range(run.range.clone(), bytes.ok_or_else(unplanned)?)?;
                }
            }
            DecodeResult::Data(batches) => {
                decoder.clear_all_ranges();
                for batch in batches {
                    consume(batch?);
                }
            }
            DecodeResult::Finished => return Ok(()),
        }
    }
}
