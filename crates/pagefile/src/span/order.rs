//! Puts reads in the order in which their bytes are stored.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::file_span::{FileSpan, Holder};
use super::fill::Filler;
use crate::{ScanOptions, parallel};

/// Small neighbours are read together up to this size. Each thread has one such range in memory.
const MAX_SWEEP_BYTES: u64 = 4 << 20;
/// Downloading a gap of this size takes far less time than a second request, and adds few bytes.
const MAX_GAP_BYTES: u64 = 64 << 10;

/// Items whose bytes are stored together, and that one thread should read in this order with one
/// [`Filler`]. They are all parts of one container, or small neighbours in a bundle or a plain
/// archive.
#[derive(Debug)]
pub(crate) struct Sweep<T> {
    /// The items, in stored order.
    pub items: Vec<T>,
    /// The stored bytes from the first item to the last.
    pub stored: FileSpan,
    /// Whether several files or containers make up the sweep.
    pub has_neighbours: bool,
}

/// Where a span is stored. The order of the fields is the order of reading.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// The file or remote object, numbered in the order of first use.
    object: usize,
    start: u64,
    /// The address of the container, and the offset in its contents.
    packed: Option<(usize, u64)>,
}

/// Calls `read` for each item on several threads, so that each container is decompressed once and
/// small neighbours in a remote object are downloaded together. Each item comes with the span that
/// it reads. The results are in stored order.
pub fn read_in_stored_order<T: Sync, R: Send>(
    items: impl IntoIterator<Item = (T, FileSpan)>,
    options: &ScanOptions,
    read: impl Fn(&T, &mut Filler) -> R + Sync,
) -> Vec<R> {
    let sweeps = in_stored_order(items);
    let is_remote = sweeps.iter().any(|it| it.stored.is_remote());
    let threads = if is_remote { options.threads_for_waiting() } else { options.max_threads() };
    let read_sweep = |sweep: &Sweep<T>| {
        let mut filler = Filler::new(options.clone());
        sweep.read(|items| Vec::from_iter(items.iter().map(|item| read(item, &mut filler))))
    };
    parallel::map_each(&sweeps, threads, read_sweep).into_iter().flatten().collect()
}

/// Divides items into sweeps, given the span that each of them reads. Items in different files keep
/// their order.
pub(crate) fn in_stored_order<T>(items: impl IntoIterator<Item = (T, FileSpan)>) -> Vec<Sweep<T>> {
    let mut objects = HashMap::new();
    let place = |(item, span): (T, FileSpan)| {
        let packed = span.packed_range(0..span.size);
        let outer = packed.as_ref().map_or(&span, |(container, _)| container.stored());
        let stored = match outer.held_in(0..outer.size, |_| true) {
            Some((holder, range)) => FileSpan::new(holder.clone(), range.end).slice(range),
            None => outer.clone(),
        };
        let count = objects.len();
        let object = *objects.entry(stored.holder.address()).or_insert(count);
        let packed = packed.map(|(container, range)| (Arc::as_ptr(container).addr(), range.start));
        (Position { object, start: stored.offset, packed }, item, stored, span)
    };
    // The spans stay alive, so that no address is used twice.
    let mut items: Vec<_> = items.into_iter().map(place).collect();
    items.sort_by(|a, b| a.0.cmp(&b.0));

    let (mut sweeps, mut last) = (Vec::<Sweep<T>>::new(), None::<Position>);
    for (position, item, stored, _) in items {
        let previous = last.as_ref().filter(|it| it.object == position.object);
        let container = |it: &Position| it.packed.map(|(address, _)| address);
        let is_same =
            previous.and_then(container).is_some_and(|it| Some(it) == container(&position));
        match sweeps.last_mut().filter(|_| previous.is_some()) {
            Some(sweep) if is_same => sweep.items.push(item),
            Some(sweep) if sweep.can_reach(stored.offset..stored.offset + stored.size) => {
                let size = stored.offset + stored.size - sweep.stored.offset;
                (sweep.stored.size, sweep.has_neighbours) = (size.max(sweep.stored.size), true);
                sweep.items.push(item);
            }
            _ => sweeps.push(Sweep { items: vec![item], stored, has_neighbours: false }),
        }
        last = Some(position);
    }
    sweeps
}

impl<T> Sweep<T> {
    fn can_reach(&self, next: Range<u64>) -> bool {
        let FileSpan { offset, size, .. } = self.stored;
        next.start <= offset + size + MAX_GAP_BYTES
            && size.max(next.end - offset) <= MAX_SWEEP_BYTES
    }

    /// Calls `read`, which should read the items. If they are neighbours in a remote object, they
    /// are first downloaded together.
    pub fn read<R>(&self, read: impl FnOnce(&[T]) -> R) -> R {
        // After a failure, each item meets the error itself when it is read.
        let _download = self.has_neighbours.then(|| self.stored.download());
        read(&self.items)
    }
}

impl FileSpan {
    /// Returns the address of the file that holds the byte at `offset`, and its offset there.
    pub(crate) fn stored_at(&self, offset: u64) -> Option<(usize, u64)> {
        let (holder, range) = self.held_in(offset..offset + 1, |_| true)?;
        Some((holder.address(), range.start))
    }

    /// If the span is one slice of a container, returns the container's address and the offset in it.
    pub(crate) fn container_address(&self) -> Option<(usize, u64)> {
        matches!(self.holder, Holder::Packed(_)).then(|| (self.holder.address(), self.offset))
    }
}
