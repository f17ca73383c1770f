//! The first pass over one archive, which finds its members and its damage.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagefile::span::Spool;
use pagefile::{FileSpan, Problem, ProblemKind, Problems, ScanOptions, parallel};

use super::format::{ArchiveReader, Member, packing_of};
use super::names::is_named_as_base;
use super::tree::{Node, Tree, components};
use super::walk::{MemberHeader, MemberKind, Walk, WalkStep};
use super::wanted::{ArchiveHints, CopyBudget, copy_wal};
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::codec::Codec;
use crate::source::packing::Packing;
use crate::source::paths::is_wal;

/// This is enough for the names of about seven million files. Without a limit, a few kilobytes of
/// zstd could describe enough members to exhaust the memory.
const MAX_TREE_BYTES: usize = 1 << 30;
/// An estimate of the memory that the decoders, the buffers and a second thread need.
const DECOMPRESSION_BYTES: usize = 48 << 20;

#[derive(Debug)]
pub(crate) struct Archive {
    pub path: PathBuf,
    pub compression: Option<&'static Codec>,
    /// The problems of the archive itself.
    pub problems: Problems,
    pub(super) tree: Tree,
    /// Whether members may be missing from the tree.
    pub(super) has_lost_members: bool,
    /// The number of files that were read to their end.
    whole_files: u64,
    /// The bytes of the archive after decryption and decompression.
    bytes: FileSpan,
    spool: Arc<Spool>,
    /// The members that were copied to the spool, by their offsets.
    copies: Mutex<HashMap<u64, FileSpan>>,
}

impl Archive {
    /// Takes the first pass over one file.
    pub fn open(path: &Path, options: &OpenOptions) -> Result<Self, OpenCause> {
        Self::open_all(&[path.to_owned()], None, options).remove(0)
    }

    /// Takes the first pass over each of these files, on several threads.
    pub fn open_all(
        paths: &[PathBuf],
        hints: Option<&ArchiveHints<'_>>,
        options: &OpenOptions,
    ) -> Vec<Result<Self, OpenCause>> {
        let find = |path: &PathBuf| {
            let file = options.store.find(path)?;
            let packing = match hints {
                Some(hints) => Some(hints.packing.clone()),
                None => packing_of(&file, path)?,
            };
            Ok((packing, file))
        };
        let files: Vec<io::Result<_>> = paths.iter().map(find).collect();
        let packed =
            files.iter().flatten().filter(|it| it.0.as_ref().is_some_and(|it| !it.is_plain()));
        let stored_bytes = packed.map(|(_, file)| file.size()).sum();
        let options = OpenOptions { scan: options.scan.metered(stored_bytes), ..options.clone() };
        if stored_bytes > 0 {
            options.scan.announce_start();
        }
        // Start with the largest archives, so that all threads finish at about the same time.
        let mut order: Vec<_> = (0..paths.len()).collect();
        order.sort_by_key(|&at| std::cmp::Reverse(files[at].as_ref().map_or(0, |it| it.1.size())));
        let threads = if paths.len() > 1 && has_memory() { options.scan.max_threads() } else { 1 };
        // All archives share one temporary file, because a backup can have thousands of parts.
        let spool = Arc::default();
        let mut opened = parallel::map_each(&order, threads, |&at| {
            let open =
                |(packing, file)| Self::read(&paths[at], file, packing, &spool, hints, &options);
            (at, find(&paths[at]).map_err(OpenCause::from).and_then(open))
        });
        opened.sort_by_key(|(at, _)| *at);
        opened.into_iter().map(|(_, archive)| archive).collect()
    }

    /// Takes the first pass. Damage is recorded in `problems`, and is not an error. `packing` is
    /// `None` if the file is not an archive.
    fn read(
        path: &Path,
        file: FileSpan,
        packing: Option<Packing>,
        spool: &Arc<Spool>,
        hints: Option<&ArchiveHints<'_>>,
        options: &OpenOptions,
    ) -> Result<Self, OpenCause> {
        let Some(packing) = packing else {
            // In a folder of backups, only the subfolder says which backup this is.
            let parts = 1 + usize::from(is_named_as_base(path));
            let name =
                PathBuf::from_iter(path.iter().skip(path.iter().count().saturating_sub(parts)));
            let what = format!(
                "{} is not a tar archive: it may be empty, damaged or encrypted",
                name.display()
            );
            return Err(OpenCause::NotADataDirectory(what));
        };
        let compression = packing.compression;
        let bytes = if packing.is_plain() {
            file
        } else if has_memory() {
            packing.unpacked(file, path)?
        } else {
            let megabytes = DECOMPRESSION_BYTES >> 20;
            let message =
                format!("there is not enough memory: decompressing it needs {megabytes} MB");
            return Err(io::Error::new(io::ErrorKind::OutOfMemory, message).into());
        };
        // WAL-G's remote pushes have no end mark. A decoder or the list of files can still tell
        // whether such an archive is complete.
        let needs_end_mark = hints.is_none_or(|it| !it.has_file_list && !bytes.is_packed());
        let walk = Walk::new(ArchiveReader::open(&bytes, &options.scan)?, needs_end_mark);
        let mut archive = Self {
            path: path.to_owned(),
            compression,
            problems: Problems::default(),
            tree: Tree::new(),
            has_lost_members: false,
            whole_files: 0,
            bytes,
            spool: Arc::clone(spool),
            copies: Mutex::default(),
        };
        archive.index(walk, &mut CopyBudget::new(options, hints))?;
        Ok(archive)
    }

    fn index(&mut self, mut walk: Walk, budget: &mut CopyBudget<'_>) -> Result<(), OpenCause> {
        let mut progress = PassPosition::Start;
        while !walk.has_ended() {
            let error = match walk.step() {
                Ok(WalkStep::End) => break,
                Ok(WalkStep::DamagedHeader(offset)) => {
                    let to = walk.has_ended().then_some("no valid header follows");
                    let to = to.unwrap_or("reading continues at the next header");
                    self.record_loss(format!(
                        "the tar header {progress}, at byte {offset}, is damaged; {to}"
                    ));
                    continue;
                }
                Ok(WalkStep::Zeroed(offset)) => {
                    self.record_loss(format!(
                        "there are only zeros {progress}, from byte {offset} on: its end \
                         was never written"
                    ));
                    break;
                }
                Ok(WalkStep::Member(entry)) => {
                    match self.add(entry, &mut walk.source, budget, &mut progress) {
                        Ok(()) if self.tree.bytes <= MAX_TREE_BYTES => continue,
                        Ok(()) => io::Error::other(format!(
                            "the names of its members need more than {} MB of memory",
                            MAX_TREE_BYTES >> 20
                        )),
                        Err(error) => error,
                    }
                }
                Ok(WalkStep::NotTar) => {
                    let format = self.program();
                    let what = format!("it is compressed with {format}, but is not a tar archive");
                    return Err(OpenCause::NotADataDirectory(what));
                }
                Err(error) => error,
            };
            if error.kind() == io::ErrorKind::Unsupported {
                let path = self.path.display();
                return Err(OpenCause::Unsupported(format!("{path} cannot be read: {error}")));
            }
            self.record_read_failure(&OpenCause::from(error).into_file_error()?, progress, &walk);
            break;
        }
        Ok(())
    }

    fn add(
        &mut self,
        MemberHeader { name, kind, end }: MemberHeader,
        source: &mut ArchiveReader,
        budget: &mut CopyBudget<'_>,
        progress: &mut PassPosition,
    ) -> io::Result<()> {
        let offset = source.position;
        *progress = PassPosition::In { name: name.clone(), data: offset..end };
        if matches!(kind, MemberKind::Leaf(Node::File(_))) && self.bytes.is_packed() && end > offset
        {
            let copy = budget.offer(&name, end - offset, source, &self.spool)?;
            self.copies().extend(copy.map(|copy| (offset, copy)));
        }
        let node = match kind {
            MemberKind::Leaf(node) => Some(node),
            MemberKind::Folder => None,
            MemberKind::HardLink(target) => Some(match self.tree.member(&target) {
                Some(Node::Folder(_)) | None => {
                    Node::Unreadable("a hard link to a file that is not in the archive".into())
                }
                Some(node) => node.clone(),
            }),
        };
        source.skip_to(end)?;
        self.whole_files += u64::from(matches!(node, Some(Node::File(_))));
        match node {
            Some(node) => self.tree.add(&name, node),
            None => drop(self.tree.add_folder(components(&name))),
        }
        *progress = PassPosition::After(name);
        Ok(())
    }

    /// Records that nothing more can be read, and why.
    fn record_read_failure(&mut self, error: &io::Error, progress: PassPosition, walk: &Walk) {
        let is_cut = error.kind() == io::ErrorKind::UnexpectedEof;
        let format = self.program();
        if walk.is_past_end_mark {
            let message = match is_cut {
                true => "the archive is cut off after its last member".to_owned(),
                false => format!(
                    "{format} reports that it is damaged ({error}): any member may be wrong"
                ),
            };
            return self.report(message);
        }
        let what = match is_cut {
            true => "the archive is cut off".to_owned(),
            false => format!("the archive is unreadable ({format}: {error})"),
        };
        let mut how_far = String::new();
        if let PassPosition::In { name, data } = &progress {
            let (done, all) = (walk.source.position - data.start, data.end - data.start);
            how_far = format!(", after {done} of its {all} bytes");
            self.tree.add(name, Node::Unreadable(format!("{what} in this file{how_far}").into()));
        }
        let rest = match self.whole_files {
            // A decoder notices a wrong checksum only at the end of a frame.
            _ if !is_cut && self.compression.is_some() => {
                "any member before that may be wrong too".to_owned()
            }
            0 => "no file is whole".to_owned(),
            1 => "the one file before that is whole".to_owned(),
            files => format!("the {files} files before that are whole"),
        };
        self.record_loss(format!("{what} {progress}{how_far}; {rest}"));
    }

    /// Returns the name of the program that wrote the archive.
    fn program(&self) -> &'static str {
        self.compression.map_or("tar", |it| it.name)
    }

    fn record_loss(&mut self, message: String) {
        self.report(message);
        self.has_lost_members = true;
    }

    fn report(&mut self, message: String) {
        self.problems.push(Problem::of_file(&self.path, message).with_kind(ProblemKind::Archive));
    }

    fn copies(&self) -> MutexGuard<'_, HashMap<u64, FileSpan>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the contents of a member, from temporary space if it was copied there.
    pub(super) fn span(&self, member: &Member) -> FileSpan {
        member.span(match member.stored_size() {
            0 => FileSpan::from_bytes(Vec::new()),
            size => match self.copies().get(&member.offset) {
                Some(copy) => copy.clone(),
                None => self.bytes.slice(member.offset..member.offset + size),
            },
        })
    }

    /// Copies those of `members` to temporary space that are not there yet, in one pass.
    pub(super) fn prefetch(
        &self,
        mut members: Vec<(&Path, Member)>,
        options: &ScanOptions,
    ) -> io::Result<()> {
        let Some((container, _)) = self.bytes.packed_range(0..1) else { return Ok(()) };
        members.retain(|(_, it)| it.stored_size() > 0 && !self.copies().contains_key(&it.offset));
        members.sort_by_key(|(_, member)| member.offset);
        members.dedup_by_key(|(_, member)| member.offset);
        if members.is_empty() {
            return Ok(());
        }
        let options = options.metered(container.stored().size());
        options.announce_start();
        let mut source = ArchiveReader::open(&self.bytes, &options)?;
        let mut wal_bytes = 0;
        for (path, member) in members {
            source.skip_to(member.offset)?;
            let copy = match path.file_name().and_then(OsStr::to_str).is_some_and(is_wal) {
                true => copy_wal(member.stored_size(), &mut source, &self.spool, &mut wal_bytes)?,
                false => self.spool.copy(member.stored_size(), &mut source)?,
            };
            self.copies().insert(member.offset, copy);
        }
        Ok(())
    }
}

/// Tests whether the memory for decompression can be allocated. A failed allocation later on would
/// abort the process without a useful message.
fn has_memory() -> bool {
    let mut trial = Vec::<u8>::new();
    let outcome = trial.try_reserve_exact(DECOMPRESSION_BYTES);
    std::hint::black_box(trial);
    outcome.is_ok()
}

/// How far the first pass has come, for messages.
enum PassPosition {
    Start,
    In { name: Vec<u8>, data: std::ops::Range<u64> },
    After(Vec<u8>),
}

impl std::fmt::Display for PassPosition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Start => f.write_str("before its first member"),
            Self::In { name, .. } => write!(f, "in {}", String::from_utf8_lossy(name)),
            Self::After(name) => write!(f, "after {}", String::from_utf8_lossy(name)),
        }
    }
}
