//! One archive: the first pass, which finds its members and what is wrong with it.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagefile::packed::{Compressed, Container, Member, Unpacked};
use pagefile::{Problem, Problems, ScanOptions};

use super::format::Format;
use super::source::{Plain, Source};
use super::spool::{CopyError, Spool};
use super::tree::{Node, Tree, components};
use super::walk::{Entry, Kind, Step, Walk};
use crate::OpenCause;

/// Room for the names of some seven million files. A few kilobytes of zstd can describe far more.
const MOST_TREE_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub(super) struct Archive {
    pub path: PathBuf,
    pub format: Format,
    pub tree: Tree,
    /// What is wrong with the archive itself.
    pub problems: Problems,
    /// Whether members may be missing from the tree.
    pub has_lost_members: bool,
    /// The files that were read to their end.
    whole_files: u64,
    container: Arc<Container>,
    spool: Mutex<Spool>,
}

impl Archive {
    /// Damage is no error.
    pub fn open(path: &Path, format: Format, options: &ScanOptions) -> Result<Self, OpenCause> {
        let container = Arc::new(match (format, format.decoder()) {
            (Format::Tar, _) => Container::Named(path.to_owned()),
            (_, Some(decoder)) => Container::Compressed(Compressed::open(path, decoder)?),
            (_, None) => return Err(OpenCause::FeatureOff(format.name())),
        });
        let mut archive = Self {
            path: path.to_owned(),
            format,
            tree: Tree::new(),
            problems: Problems::default(),
            has_lost_members: false,
            whole_files: 0,
            container: Arc::clone(&container),
            spool: Mutex::default(),
        };
        match &*container {
            Container::Compressed(file) => file.read(options, |from| archive.index(from))?.0?,
            _ => archive.index(&mut Plain::new(File::open(path)?)?)?,
        }
        Ok(archive)
    }

    fn index(&mut self, source: &mut dyn Source) -> Result<(), OpenCause> {
        let (mut walk, mut place) = (Walk::new(source), Place::Start);
        while !walk.has_ended() {
            let error = match walk.step() {
                Ok(Step::End) => break,
                Ok(Step::Garbled(offset)) => {
                    let to = walk.has_ended().then_some("no other follows");
                    let to = to.unwrap_or("reading goes on at the next");
                    self.lose(format!(
                        "the tar header {place}, at byte {offset}, is damaged; {to}"
                    ));
                    continue;
                }
                Ok(Step::Zeroed(offset)) => {
                    self.lose(format!(
                        "there are only zeros {place}, from byte {offset} on: its end was never written"
                    ));
                    break;
                }
                Ok(Step::Member(entry)) => match self.add(entry, walk.source, &mut place) {
                    Ok(()) if self.tree.bytes() <= MOST_TREE_BYTES => continue,
                    Ok(()) => io::Error::other("it has too many members"),
                    Err(CopyError::Archive(error)) => error,
                    Err(CopyError::Spool(error)) => return Err(OpenCause::TemporaryFile(error)),
                },
                Err(error) if Walk::is_foreign(&error) => {
                    let what =
                        format!("it is compressed with {}, but is no tar", self.format.name());
                    return Err(OpenCause::NotADataDirectory(what + " archive"));
                }
                Err(error) => error,
            };
            self.give_up(&error, place, walk.is_past_end_mark(), walk.source.position());
            break;
        }
        Ok(())
    }

    fn add(
        &mut self,
        Entry { name, kind, end }: Entry,
        source: &mut dyn Source,
        place: &mut Place,
    ) -> Result<(), CopyError> {
        let offset = source.position();
        *place = Place::In { name: name.clone(), data: offset..end };
        let node = match kind {
            Kind::File { size, pieces } => {
                let (container, pieces) = (Arc::clone(&self.container), pieces.map(Arc::from));
                let member = Member { container, offset, size, pieces };
                if member.compressed().is_some() {
                    self.spool().offer(&name, &member, source)?;
                }
                Some(Node::File(member))
            }
            Kind::Folder => None,
            Kind::SymbolicLink(target) => Some(Node::Link(target.into())),
            Kind::HardLink(target) => Some(match self.tree.member(&target) {
                Some(Node::Folder(_)) | None => {
                    Node::Unreadable("a hard link to a file that the archive lacks".into())
                }
                Some(node) => node.clone(),
            }),
            Kind::Other => Some(Node::Unreadable("not a regular file".into())),
        };
        source.skip_to(end).map_err(CopyError::Archive)?;
        self.whole_files += u64::from(matches!(node, Some(Node::File(_))));
        match node {
            Some(node) => self.tree.add(&name, node),
            None => drop(self.tree.add_folder(components(&name))),
        }
        *place = Place::After(name);
        Ok(())
    }

    /// Records why nothing beyond `position` can be read.
    fn give_up(&mut self, error: &io::Error, place: Place, is_past_end_mark: bool, position: u64) {
        let is_cut = error.kind() == io::ErrorKind::UnexpectedEof;
        let format = self.format.name();
        if is_past_end_mark {
            let message = match is_cut {
                true => "the archive is cut off after its last member".to_owned(),
                false => format!("{format} finds it damaged ({error}): any member may be wrong"),
            };
            return self.problems.push(Problem::of_file(&self.path, message));
        }
        let what = match is_cut {
            true => "the archive is cut off".to_owned(),
            false => format!("the archive is unreadable ({format}: {error})"),
        };
        let mut how_far = String::new();
        if let Place::In { name, data } = &place {
            let (done, all) = (position - data.start, data.end - data.start);
            how_far = format!(", after {done} of its {all} bytes");
            self.tree.add(name, Node::Unreadable(format!("{what} in this file{how_far}").into()));
        }
        let rest = match self.whole_files {
            // A decoder learns only at the end of a frame that its checksum is wrong.
            _ if !is_cut && self.format != Format::Tar => {
                "any member before that may be wrong too".to_owned()
            }
            0 => "no file is whole".to_owned(),
            1 => "the one file before that is whole".to_owned(),
            files => format!("the {files} files before that are whole"),
        };
        self.lose(format!("{what} {place}{how_far}; {rest}"));
    }

    fn lose(&mut self, message: String) {
        self.problems.push(Problem::of_file(&self.path, message));
        self.has_lost_members = true;
    }

    fn spool(&self) -> MutexGuard<'_, Spool> {
        self.spool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Where to read a member of the tree.
    pub fn nearest(&self, member: Member) -> Member {
        self.spool().copy_of(&member).unwrap_or(member)
    }

    /// Copies those of `members` that lie in this archive and are still compressed, in one pass.
    pub fn fetch(&self, members: &[Member], options: &ScanOptions) -> Result<(), OpenCause> {
        let Container::Compressed(file) = &*self.container else { return Ok(()) };
        let is_wanted = |it: &&Member| Arc::ptr_eq(&it.container, &self.container) && it.size > 0;
        let mut members: Vec<_> = members.iter().filter(is_wanted).collect();
        members.sort_by_key(|member| member.offset);
        members.dedup_by_key(|member| member.offset);
        let copy = |from: &mut Unpacked<'_>| {
            members.iter().try_for_each(|member| {
                from.skip_to(member.offset).map_err(CopyError::Archive)?;
                self.spool().copy(member, from)
            })
        };
        match if members.is_empty() { Ok(()) } else { file.read(options, copy)?.0 } {
            Ok(()) => Ok(()),
            Err(CopyError::Archive(error)) => Err(error.into()),
            Err(CopyError::Spool(error)) => Err(OpenCause::TemporaryFile(error)),
        }
    }
}

/// How far the first pass has come.
enum Place {
    Start,
    In { name: Vec<u8>, data: std::ops::Range<u64> },
    After(Vec<u8>),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Start => f.write_str("before its first member"),
            Self::In { name, .. } => write!(f, "in {}", String::from_utf8_lossy(name)),
            Self::After(name) => write!(f, "after {}", String::from_utf8_lossy(name)),
        }
    }
}
