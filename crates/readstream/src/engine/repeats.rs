//! Finds the read that covers a span, in a time that does not grow with the number of reads.
//!
//! Files are cut into cells that are at least as long as the longest read. A read is listed under the
//! cell in which it begins, so one that covers a span is listed under that span's cell or the one
//! before. The lists are the chains of a hash table.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::FileId;
use crate::block::Span;
use crate::io::Ticket;

const NONE: u32 = u32::MAX;

#[derive(Default)]
pub(super) struct Repeats {
    /// The first ticket of each chain. The length is a power of two.
    chains: Vec<u32>,
    /// By ticket: the read's span, which is empty if it is not listed, and the next in its chain.
    reads: Vec<(Span, u32)>,
    /// The base-2 logarithm of a cell's length.
    cell_bits: u32,
    /// No read has ever gone beyond this. It spares an ascending scan every search.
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

    /// Does nothing if the read is not listed.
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

    /// A read that covers `span` and that `accept` agrees to.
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
    fn it_agrees_with_a_search_of_every_read() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut repeats, mut model) = (Repeats::default(), [None::<Span>; 100]);
        let mut found = 0;
        for round in 1..20_000 {
            let mut span = |max_len: u64| {
                let start = random.u64(..3000);
                Span { file: FileId(random.u32(..2)), start, end: start + random.u64(1..=max_len) }
            };
            // Reads get longer and more numerous, so that the table is rebuilt for both reasons.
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
