//! A fork's segment files as one run of blocks.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use readstream::{BlockId, BoxError, Caching, Cause, Descriptor, Extent, FileId, Storage};

use crate::checksum::{BATCH, checksums};
use crate::name::segment_number;
use crate::{BlockNumber, Layout, Page, PageError, Problem, Problems};

/// The blocks of `16418`, `16418.1`, `16418.2` and so on.
///
/// As a [`Storage`] it has one file, and refuses a page with a bad header or, if asked, a wrong
/// checksum; the cause is a [`PageError`]. Its length is fixed when it is opened.
#[derive(Clone, Debug)]
pub struct Fork {
    path: PathBuf,
    layout: Layout,
    verify_checksums: bool,
    block_count: BlockNumber,
    problems: Problems,
}

impl Fork {
    /// Measures the fork whose first segment is `path`.
    ///
    /// As for the server, it ends with the first segment that is not full. Whatever lies beyond
    /// that, and part of a block at its end, are [`problems`](Self::problems).
    ///
    /// # Errors
    /// If the first segment cannot be measured.
    pub fn open(
        path: impl Into<PathBuf>,
        layout: Layout,
        verify_checksums: bool,
    ) -> io::Result<Self> {
        let (path, problems) = (path.into(), Problems::default());
        let mut fork = Self { path, layout, verify_checksums, block_count: 0, problems };
        let (mut last, mut bytes) = (0, file_len(&fork.path)?);
        while fork.add_segment(last, bytes) {
            bytes = match file_len(&fork.segment_path(last + 1)) {
                Ok(bytes) => bytes,
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => {
                    fork.file_problem(last + 1, error);
                    return Ok(fork);
                }
            };
            last += 1;
        }
        fork.look_beyond(last, bytes);
        Ok(fork)
    }

    /// Returns whether another segment may follow.
    fn add_segment(&mut self, segment: u32, bytes: u64) -> bool {
        let (block_size, full) = (self.layout.block_size() as u64, self.layout.segment_bytes());
        let blocks = (bytes.min(full) / block_size) as BlockNumber;
        let Some(block_count) = self.block_count.checked_add(blocks) else {
            self.file_problem(segment, "the relation has more blocks than can be numbered");
            return false;
        };
        self.block_count = block_count;
        if bytes > full {
            self.file_problem(
                segment,
                format_args!("{bytes} bytes are more than a segment's {full}"),
            );
        } else if let partial @ 1.. = bytes % block_size {
            let message =
                format!("the file is cut after {partial} of this block's {block_size} bytes");
            self.problems.push(self.problem(block_count, message));
        }
        bytes == full
    }

    /// Truncation leaves empty segments behind. One with data means that some before it is lost.
    fn look_beyond(&mut self, last: u32, last_bytes: u64) {
        let has_data =
            |&segment: &u32| file_len(&self.segment_path(segment)).is_ok_and(|len| len > 0);
        // The next two are probed as well, in case the directory cannot be listed.
        let mut later = BTreeSet::from([last.saturating_add(1), last.saturating_add(2)]);
        let possible = last.saturating_add(1)..=self.layout.last_segment();
        later.extend(listed_segments(&self.path).filter(|segment| possible.contains(segment)));
        let Some(stray) = later.into_iter().find(has_data) else { return };

        let (full, stray) = (self.layout.segment_bytes(), self.segment_path(stray));
        let stray = stray.file_name().unwrap_or_default().display();
        if last_bytes == full {
            self.file_problem(
                last + 1,
                format_args!("this segment is missing, though {stray} exists"),
            );
        } else if last_bytes < full {
            let message =
                format!("this segment has {last_bytes} of {full} bytes, though {stray} follows");
            self.file_problem(last, message);
        }
    }

    fn file_problem(&mut self, segment: u32, message: impl fmt::Display) {
        let path = self.segment_path(segment);
        self.problems.push(Problem { path, block: None, message: message.to_string() });
    }

    fn segment_path(&self, segment: u32) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        if segment > 0 {
            path.push(format!(".{segment}"));
        }
        path.into()
    }

    /// The number of whole blocks.
    pub fn block_count(&self) -> BlockNumber {
        self.block_count
    }

    /// The bytes in those blocks.
    pub fn size(&self) -> u64 {
        u64::from(self.block_count) * self.layout.block_size() as u64
    }

    /// The sizes of its blocks and segments.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Whether reading verifies checksums.
    pub fn verifies_checksums(&self) -> bool {
        self.verify_checksums
    }

    /// What is wrong with the files' lengths.
    pub fn problems(&self) -> &Problems {
        &self.problems
    }

    /// Describes a fault in one of its blocks or, with `None`, in the whole.
    pub fn problem(
        &self,
        block: impl Into<Option<BlockNumber>>,
        message: impl fmt::Display,
    ) -> Problem {
        let block = block.into();
        Problem { path: self.path(block.unwrap_or(0).into()), block, message: message.to_string() }
    }
}

fn file_len(path: &Path) -> io::Result<u64> {
    let metadata = fs::metadata(path)?;
    if metadata.is_file() {
        Ok(metadata.len())
    } else {
        Err(io::Error::other("not a regular file"))
    }
}

/// The numbers of the files beside `first` that are named like its later segments.
fn listed_segments(first: &Path) -> impl Iterator<Item = u32> {
    let name = first.file_name().unwrap_or_default().as_encoded_bytes();
    let entries =
        fs::read_dir(first.with_file_name(".")).into_iter().flatten().map_while(Result::ok);
    entries.filter_map(move |entry| {
        let entry = entry.file_name();
        let suffix = entry.as_encoded_bytes().strip_prefix(name)?.strip_prefix(b".")?;
        segment_number(str::from_utf8(suffix).ok()?)
    })
}

fn verify(bytes: &[u8], computed: Option<u16>) -> Result<(), PageError> {
    let page = Page::parse(bytes)?;
    match (computed.filter(|_| !page.is_new()), page.stored_checksum()) {
        (Some(_), None) => Err(PageError::NoChecksum),
        (Some(computed), Some(stored)) if stored != computed => {
            Err(PageError::Checksum { stored, computed })
        }
        _ => Ok(()),
    }
}

impl Storage for Fork {
    fn block_size(&self) -> usize {
        self.layout.block_size()
    }

    fn refresh(&self, _: FileId) -> io::Result<BlockNumber> {
        Ok(self.block_count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        let block_count = if block.file == FileId::default() { self.block_count } else { 0 };
        if block.number >= block_count {
            return Err(Cause::PastEnd { block_count });
        }
        let first = block.number - block.number % self.layout.segment_blocks();
        let end = first.saturating_add(self.layout.segment_blocks()).min(block_count);
        Ok(Extent::new(Descriptor::open(self.path(block), caching)?, first..end, 0))
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.segment_path(block.number / self.layout.segment_blocks())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        let (block_size, mut block) = (self.layout.block_size(), first.number);
        for batch in pages.chunks(BATCH * block_size) {
            let computed = self.verify_checksums.then(|| checksums(batch, block_size, block));
            for (index, page) in batch.chunks_exact(block_size).enumerate() {
                if let Err(error) = verify(page, computed.map(|computed| computed[index])) {
                    reject(block, error.into());
                }
                block += 1;
            }
        }
    }
}
