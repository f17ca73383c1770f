//! Writes and scans the file of the Parquet cases of the benchmark `engines`.
//!
//! Each line of the input is a job, and gets one line of output:
//!
//! - `write ROWS ROWS_PER_GROUP` writes the file that the argument names.
//! - `WAY all` and `WAY some` read five of its columns, check their sums, and print the nanoseconds.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use object_store::local::LocalFileSystem;
use object_store::{ObjectStore, ObjectStoreExt};
use parquet::arrow::arrow_reader::{
    ArrowReaderBuilder, ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
    RowSelection,
};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::arrow::push_decoder::ParquetPushDecoderBuilder;
use parquet::arrow::{ArrowWriter, ParquetRecordBatchStreamBuilder, ProjectionMask};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData};
use parquet::file::properties::WriterProperties;
use readstream::{BoxError, StreamOptions};
use readstream_parquet::{FileReader, scan};

const COLUMNS: usize = 20;
const WANTED: [usize; 5] = [1, 5, 9, 13, 17];
const BATCH_ROWS: usize = 8192;

fn value(column: usize, row: usize) -> i64 {
    ((row * COLUMNS + column) as i64).wrapping_mul(0x2545_F491_4F6C_DD1D)
}

fn write(path: &Path, rows: usize, rows_per_group: usize) -> Result<()> {
    let batch = |start: usize| {
        let values =
            |column| (start..rows.min(start + BATCH_ROWS)).map(move |it| value(column, it));
        let array = |column| Arc::new(Int64Array::from_iter_values(values(column))) as ArrayRef;
        RecordBatch::try_from_iter((0..COLUMNS).map(|it| (format!("c{it}"), array(it))))
    };
    let properties = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_max_row_group_row_count(Some(rows_per_group));
    let mut writer =
        ArrowWriter::try_new(File::create(path)?, batch(0)?.schema(), Some(properties.build()))?;
    (0..rows).step_by(BATCH_ROWS).try_for_each(|start| writer.write(&batch(start)?))?;
    Ok(writer.into_inner()?.sync_all()?)
}

/// Reads through `object_store`, as the parquet crate's own example does.
struct Store(LocalFileSystem, object_store::path::Path);

impl AsyncFileReader for Store {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        Box::pin(async { self.0.get_range(&self.1, range).await.map_err(external) })
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        Box::pin(async move { self.0.get_ranges(&self.1, &ranges).await.map_err(external) })
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        unreachable!("the metadata is loaded before the clock starts")
    }
}

fn external(error: object_store::Error) -> ParquetError {
    ParquetError::External(error.into())
}

fn select<T>(
    builder: ArrowReaderBuilder<T>,
    rows: &[Range<usize>],
    total: usize,
) -> ArrowReaderBuilder<T> {
    let columns = ProjectionMask::leaves(builder.parquet_schema(), WANTED);
    let builder = builder.with_projection(columns).with_batch_size(BATCH_ROWS);
    if rows[0].len() == total {
        return builder;
    }
    builder.with_row_selection(RowSelection::from_consecutive_ranges(rows.iter().cloned(), total))
}

async fn time(
    path: &Path,
    metadata: ArrowReaderMetadata,
    way: &str,
    all: bool,
) -> Result<u128, BoxError> {
    let total = metadata.metadata().file_metadata().num_rows() as usize;
    // The selection is 1,000 rows of every 100,000, which is about one page in five.
    let (step, len) = if all { (total, total) } else { (100_000, 1000) };
    let rows = Vec::from_iter((0..total).step_by(step).map(|start| start..total.min(start + len)));
    let mut sum = 0_i64;
    let mut add = |batch: RecordBatch| {
        let values = batch.columns().iter().map(|it| it.as_primitive::<Int64Type>().values());
        values.for_each(|it| sum = it.iter().fold(sum, |sum, &it| sum.wrapping_add(it)));
    };

    let began = Instant::now();
    let file = FileReader::open(path, StreamOptions::new().direct(way == "direct_plan"))?;
    match way {
        "file" => {
            let builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata(File::open(path)?, metadata);
            select(builder, &rows, total).build()?.try_for_each(|batch| batch.map(&mut add))?;
        }
        "plan" | "direct_plan" => {
            let builder = ParquetPushDecoderBuilder::new_with_metadata(metadata);
            scan(&file, select(builder, &rows, total).build()?, add).await?;
        }
        _ => {
            let input: Box<dyn AsyncFileReader> = match way {
                "reader" => Box::new(file),
                _ => Box::new(Store(
                    LocalFileSystem::new(),
                    object_store::path::Path::from_filesystem_path(path)?,
                )),
            };
            let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(input, metadata);
            let mut batches = select(builder, &rows, total).build()?;
            while let Some(batch) = batches.try_next().await? {
                add(batch);
            }
        }
    }
    let elapsed = began.elapsed();
    let expected = rows.into_iter().flatten().flat_map(|row| WANTED.map(|it| value(it, row)));
    assert_eq!(sum, expected.fold(0, i64::wrapping_add), "{way} read the wrong values");
    Ok(elapsed.as_nanos())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let path = std::path::PathBuf::from(std::env::args_os().nth(1).ok_or("usage: peer FILE")?);
    let mut metadata = None;
    for line in io::stdin().lines() {
        match Vec::from_iter(line?.split(' '))[..] {
            ["write", rows, rows_per_group] => {
                write(&path, rows.parse()?, rows_per_group.parse()?)?;
                let options =
                    ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Required);
                metadata = Some(ArrowReaderMetadata::load(&File::open(&path)?, options)?);
                println!("0");
            }
            [way, rows] => {
                let metadata = metadata.clone().ok_or("no file has been written")?;
                println!("{}", time(&path, metadata, way, rows == "all").await?);
            }
            _ => return Err("unknown job".into()),
        }
    }
    Ok(())
}
