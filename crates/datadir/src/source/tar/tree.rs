//! The names of an archive's members, as a tree in memory.
//!
//! This module never touches the file system. In a member's name, `..` is an ordinary folder. A
//! link can only lead to another member.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::format::Member;

/// The maximum number of names that are looked up to resolve one path. Links can form loops.
const MAX_STEPS: u32 = 10_000;
/// This limits a path to 40 links, as Linux does.
const STEPS_PER_LINK: u32 = MAX_STEPS / 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FolderId(usize);

pub(super) const TOP: FolderId = FolderId(0);

#[derive(Clone, Debug)]
pub(super) enum Node {
    Folder(FolderId),
    File(Member),
    Link(Box<[u8]>),
    /// A member that cannot be read, with the reason.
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
    /// An estimate of the memory that the tree uses.
    pub bytes: usize,
}

pub(super) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
}

impl Tree {
    pub fn new() -> Self {
        let top = Folder { parent: TOP, name: Box::default(), children: BTreeMap::new() };
        Self { folders: vec![top], bytes: 0 }
    }

    /// Adds a folder, and any above it that are missing.
    pub fn add_folder<'a>(&mut self, path: impl Iterator<Item = &'a [u8]>) -> FolderId {
        path.fold(TOP, |parent, name| {
            if let Some(&Node::Folder(known)) = self.folders[parent.0].children.get(name) {
                return known;
            }
            let new = FolderId(self.folders.len());
            self.folders.push(Folder { parent, name: name.into(), children: BTreeMap::new() });
            // The first node of a `BTreeMap` has room for eleven entries.
            self.bytes += name.len() + 12 * size_of::<(Box<[u8]>, Node)>();
            self.put(parent, name, Node::Folder(new));
            new
        })
    }

    /// Adds a member. It replaces an earlier member of the same name, as it would in unpacking.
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

    /// Returns the member with exactly this name, without following links.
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

    /// Resolves `path`, following links. The result is a link only if its target is not in the
    /// archive.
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

    /// Resolves the target of a link in the folder `from`.
    ///
    /// The archive does not record which folder was its top. For an absolute target, this therefore
    /// takes the longest suffix that exists in the archive, starting from the top or else from one
    /// of the folders above `from`.
    fn follow_link(&self, from: FolderId, target: &[u8], steps_left: &mut u32) -> Option<Node> {
        *steps_left = steps_left.checked_sub(STEPS_PER_LINK)?;
        let names: Vec<_> = components(target).collect();
        let mut follow = |from, names: &[&[u8]]| {
            let found = self.follow(from, names.iter().copied(), steps_left);
            found.filter(|node| !matches!(node, Node::Link(_)))
        };
        if target.starts_with(b"/") {
            let mut way: Vec<_> = self.ancestors(from).collect();
            way.push(TOP);
            let ends = way.iter().rev().flat_map(|&top| (0..names.len()).map(move |at| (top, at)));
            // A long target in a deep folder has millions of candidates, so limit them too.
            ends.take(MAX_STEPS as usize).find_map(|(top, first)| follow(top, &names[first..]))
        } else {
            follow(from, &names)
        }
    }

    /// Returns the folders that contain the file `path`. It does not search below such a folder.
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

    /// Returns `folder` and its ancestors, without the top.
    fn ancestors(&self, folder: FolderId) -> impl Iterator<Item = FolderId> {
        let up = |it: &FolderId| Some(self.folders[it.0].parent);
        std::iter::successors(Some(folder), up).take_while(|&it| it != TOP)
    }

    pub fn path_of(&self, folder: FolderId) -> PathBuf {
        let way: Vec<_> = self.ancestors(folder).collect();
        way.iter().rev().map(|it| OsStr::from_bytes(&self.folders[it.0].name)).collect()
    }
}
