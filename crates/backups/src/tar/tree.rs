//! An archive's names, as a tree in memory.
//!
//! Nothing here touches the file system. `..` in a member's name is a folder like any other, and a
//! link leads to another member or nowhere.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::member::Member;

/// The names that finding one path may look up, however its links lead round or branch.
const MAX_STEPS: u32 = 10_000;
/// So that there are at most 40, as for Linux.
const STEPS_PER_LINK: u32 = MAX_STEPS / 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FolderId(usize);

pub(super) const TOP: FolderId = FolderId(0);

#[derive(Clone, Debug)]
pub(super) enum Node {
    Folder(FolderId),
    File(Member),
    Link(Box<[u8]>),
    /// For this reason.
    Unreadable(Box<str>),
}

#[derive(Debug)]
struct Folder {
    parent: FolderId,
    name: Box<[u8]>,
    children: BTreeMap<Box<[u8]>, Node>,
}

#[derive(Debug)]
pub(super) struct Tree {
    folders: Vec<Folder>,
    /// About the memory that it takes.
    bytes: usize,
}

pub(super) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

impl Tree {
    pub fn new() -> Self {
        let top = Folder { parent: TOP, name: Box::default(), children: BTreeMap::new() };
        Self { folders: vec![top], bytes: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a folder, and any above it that are missing.
    pub fn add_folder<'a>(&mut self, path: impl Iterator<Item = &'a [u8]>) -> FolderId {
        path.fold(TOP, |parent, name| {
            if let Some(&Node::Folder(known)) = self.folders[parent.0].children.get(name) {
                return known;
            }
            let new = FolderId(self.folders.len());
            self.folders.push(Folder { parent, name: name.into(), children: BTreeMap::new() });
            // A map's first node has room for eleven entries.
            self.bytes += name.len() + 12 * size_of::<(Box<[u8]>, Node)>();
            self.put(parent, name, Node::Folder(new));
            new
        })
    }

    /// As in unpacking, it replaces an earlier member of its name.
    pub fn add(&mut self, path: &[u8], node: Node) {
        let mut path = components(path);
        if let Some(name) = path.next_back() {
            let folder = self.add_folder(path);
            self.put(folder, name, node);
        }
    }

    fn put(&mut self, folder: FolderId, name: &[u8], node: Node) {
        self.bytes += 2 * size_of::<(Box<[u8]>, Node)>() + name.len();
        self.bytes += match &node {
            Node::Folder(_) => 0,
            Node::File(member) => member.pieces.as_deref().map_or(0, size_of_val),
            Node::Link(target) => target.len(),
            Node::Unreadable(why) => why.len(),
        };
        self.folders[folder.0].children.insert(name.into(), node);
    }

    /// The member of exactly this name. No link is followed.
    pub fn member(&self, path: &[u8]) -> Option<&Node> {
        let mut path = components(path);
        let (name, mut folder) = (path.next_back()?, TOP);
        for name in path {
            let Node::Folder(inner) = self.child(folder, name)? else { return None };
            folder = *inner;
        }
        self.child(folder, name)
    }

    pub fn child(&self, folder: FolderId, name: &[u8]) -> Option<&Node> {
        self.folders[folder.0].children.get(name)
    }

    pub fn children(&self, folder: FolderId) -> impl Iterator<Item = (&OsStr, &Node)> {
        self.folders[folder.0].children.iter().map(|(name, node)| (OsStr::from_bytes(name), node))
    }

    /// What `path` leads to. That is a link only if it leads nowhere, or out of the archive.
    pub fn find(&self, from: FolderId, path: &[u8]) -> Option<Node> {
        self.follow(from, components(path), &mut { MAX_STEPS })
    }

    pub fn find_folder(&self, from: FolderId, path: &[u8]) -> Option<FolderId> {
        match self.find(from, path)? {
            Node::Folder(folder) => Some(folder),
            _ => None,
        }
    }

    fn follow<'a>(
        &self,
        from: FolderId,
        path: impl Iterator<Item = &'a [u8]>,
        steps_left: &mut u32,
    ) -> Option<Node> {
        let mut node = Node::Folder(from);
        for name in path {
            *steps_left = steps_left.checked_sub(1)?;
            node = match node {
                Node::Folder(TOP) if name == b".." => return None,
                Node::Folder(folder) if name == b".." => {
                    Node::Folder(self.folders[folder.0].parent)
                }
                Node::Folder(folder) => match self.child(folder, name)? {
                    link @ Node::Link(target) => {
                        self.follow_link(folder, target, steps_left).unwrap_or_else(|| link.clone())
                    }
                    other => other.clone(),
                },
                Node::Link(_) => return Some(node),
                Node::File(_) | Node::Unreadable(_) => return None,
            };
        }
        Some(node)
    }

    /// The archive's top could have been any folder on an absolute target's way, so the longest end
    /// of that target which it holds is taken: from its top, or else from a leading folder.
    fn follow_link(&self, from: FolderId, target: &[u8], steps_left: &mut u32) -> Option<Node> {
        *steps_left = steps_left.checked_sub(STEPS_PER_LINK)?;
        let names: Vec<_> = components(target).collect();
        let mut follow = |from, names: &[&[u8]]| {
            let found = self.follow(from, names.iter().copied(), steps_left);
            found.filter(|node| !matches!(node, Node::Link(_)))
        };
        if target.starts_with(b"/") {
            let mut way: Vec<_> = self.way_up(from).collect();
            way.push(TOP);
            let ends = way.iter().rev().flat_map(|&top| (0..names.len()).map(move |at| (top, at)));
            // Each takes a step at least, and a long target in a deep folder has millions.
            ends.take(MAX_STEPS as usize).find_map(|(top, first)| follow(top, &names[first..]))
        } else {
            follow(from, &names)
        }
    }

    /// The folders that hold `path`, without those beneath another that does.
    pub fn folders_with(&self, path: &[u8]) -> Vec<FolderId> {
        let (mut found, mut waiting) = (Vec::new(), vec![TOP]);
        while let Some(folder) = waiting.pop() {
            if matches!(self.find(folder, path), Some(Node::File(_))) {
                found.push(folder);
                continue;
            }
            waiting.extend(self.children(folder).filter_map(|(_, node)| match node {
                Node::Folder(inner) => Some(*inner),
                _ => None,
            }));
        }
        found.reverse();
        found
    }

    /// From `folder` to just below the top.
    fn way_up(&self, folder: FolderId) -> impl Iterator<Item = FolderId> {
        let up = |it: &FolderId| Some(self.folders[it.0].parent);
        std::iter::successors(Some(folder), up).take_while(|&it| it != TOP)
    }

    pub fn path_of(&self, folder: FolderId) -> PathBuf {
        let way: Vec<_> = self.way_up(folder).collect();
        way.iter().rev().map(|it| OsStr::from_bytes(&self.folders[it.0].name)).collect()
    }
}
