//! Finds a read that covers a given span, in a time that does not depend on the number of reads.
//!
//! Each file is divided into cells of equal size, at least as long as the longest read. A read is
//! stored in a chained hash table, under the cell in which it begins. A read that covers a span
//! must begin in the same cell as the span or in the previous cell, so only two chains are
//! searched.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::FileId;
use crate::block::{Span, Ticket};

/// Marks the end of a chain.
const NONE: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Repeats {
    /// The first ticket of each chain. The number of chains is a power of two.
    chains: Vec<u32>,
    /// For each ticket, the span of the read and the next ticket in its chain. The span is empty if
    /// the read is not in the table.
    reads: Vec<(Span, u32)>,
    /// The base-2 logarithm of the cell size.
    cell_bits: u32,
    /// The highest position at which any read has ended. An ascending scan is always beyond it, and
    /// so never has to search.
    high_water: (FileId, u64),
}

impl Repeats {
    pub fn insert(&mut self, ticket: Ticket, span: Span) {
        self.high_water = self.high_water.max((span.file, span.end));
        let cell_bits = span.len().next_power_of_two().ilog2();
        if ticket >= self.reads.len() || cell_bits > self.cell_bits {
            self.rebuild(self.reads.len().max((ticket + 1).next_power_of_two()), cell_bits);
        }
        self.link(ticket, span);
    }

    #[cold]
    fn rebuild(&mut self, tickets: usize, cell_bits: u32) {
        self.cell_bits = self.cell_bits.max(cell_bits);
        self.reads.resize(tickets.max(8), (Span::default(), NONE));
        self.chains.clear();
        self.chains.resize(self.reads.len() * 4, NONE);
        for ticket in 0..self.reads.len() {
            if self.reads[ticket].0.len() > 0 {
                self.link(ticket, self.reads[ticket].0);
            }
        }
    }

    fn link(&mut self, ticket: Ticket, span: Span) {
        let chain = self.chain(span.file, span.start >> self.cell_bits);
        self.reads[ticket] = (span, self.chains[chain]);
        self.chains[chain] = ticket as u32;
    }

    /// Removes a read. This does nothing if the read is not in the table.
    pub fn remove(&mut self, ticket: Ticket) {
        let Some(&(span, next)) = self.reads.get(ticket).filter(|it| it.0.len() > 0) else {
            return;
        };
        self.reads[ticket].0 = Span::default();
        let chain = self.chain(span.file, span.start >> self.cell_bits);
        let mut link = &mut self.chains[chain];
        while *link != ticket as u32 {
            let current = *link as usize;
            link = &mut self.reads[current].1;
        }
        *link = next;
    }

    /// Returns a read that covers `span` and for which `accept` returns true.
    #[inline]
    pub fn find(&self, span: Span, accept: impl Fn(Ticket) -> bool) -> Option<Ticket> {
        if (span.file, span.end) > self.high_water {
            return None;
        }
        let cell = span.start >> self.cell_bits;
        for cell in [cell, cell.wrapping_sub(1)] {
            let mut ticket = self.chains[self.chain(span.file, cell)] as usize;
            while let Some(&(read, next)) = self.reads.get(ticket) {
                if read.contains(span) && accept(ticket) {
                    return Some(ticket);
                }
                ticket = next as usize;
            }
        }
        None
    }

    #[inline]
    fn chain(&self, file: FileId, cell: u64) -> usize {
        FxBuildHasher.hash_one((file, cell)) as usize & (self.chains.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn find_agrees_with_a_linear_search() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut repeats, mut model) = (Repeats::default(), [None::<Span>; 100]);
        let mut found = 0;
        for round in 1..20_000 {
            let mut span = |max_len: u64| {
                let start = random.u64(..3000);
                Span { file: FileId(random.u32(..2)), start, end: start + random.u64(1..=max_len) }
            };
            // The reads become longer and more numerous, so that both causes of a rebuild occur.
            let (read, wanted) = (span(1 + round / 100), span(4));
            let ticket = random.usize(..model.len().min(round as usize));
            repeats.remove(ticket);
            model[ticket] = random.bool().then_some(read).inspect(|&it| repeats.insert(ticket, it));

            let covers = |ticket: usize| model[ticket].is_some_and(|read| read.contains(wanted));
            match repeats.find(wanted, |_| true) {
                Some(ticket) => {
                    assert!(covers(ticket));
                    found += 1;
                }
                None => assert!(!(0..model.len()).any(covers)),
            }
        }
        assert!(found > 1000);
    }
}
