//! Samples a table in two stages, as `acquire_sample_rows` does for `ANALYZE`: it chooses blocks at
//! random, and then chooses rows at random from those blocks.
//!
//! The random number generator is not the server's, so the sample has the same distribution as the
//! server's but not the same rows.

use fastrand::Rng;
use pagefile::readstream::{self, StreamOptions};
use pagefile::{BlockNumber, Findings, IoReport, Page, Tid};

use super::{Row, Table, page_problem, parse_verified};
use crate::{HeapPage, HeapPageError, HeapTuple, UnknownRows, Visibility};

/// The size and the seed of a sample.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct SampleOptions {
    blocks: u64,
    rows: u64,
    seed: u64,
}

impl SampleOptions {
    /// Samples up to `rows` rows from up to `rows` blocks. `ANALYZE` uses 30,000 by default.
    pub fn new(rows: u64) -> Self {
        Self { blocks: rows, rows, seed: 0 }
    }

    /// Sets the seed. The same seed gives the same sample. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Reads the same blocks and gives the same estimates, but keeps no rows in memory.
    pub fn estimates_only(self) -> Self {
        Self { rows: 0, ..self }
    }
}

/// The result of [`Table::sample`]. If every block was sampled, the estimates are exact.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sample {
    /// The number of blocks that the estimates are based on. Damaged blocks are not included.
    pub sampled_blocks: BlockNumber,
    /// The estimated number of visible rows in the table.
    pub estimated_live_rows: u64,
    /// The estimated number of dead tuples and dead line pointers. A tuple that a prepared
    /// transaction has inserted counts as neither live nor dead.
    pub estimated_dead_rows: u64,
    /// The estimated number of tuples that may be live or dead. Each of them is also included in
    /// one of the two estimates above.
    pub estimated_unknown: UnknownRows,
    /// The findings from opening the fork, followed by those from the sampled blocks.
    pub findings: Findings,
    /// The I/O statistics of the sample.
    pub io: IoReport,
    rows: Vec<(Tid, Box<[u8]>)>,
}

impl Sample {
    /// Returns the sampled rows, in physical order.
    #[expect(clippy::missing_panics_doc, reason = "each was parsed before it was copied")]
    pub fn rows(&self) -> impl ExactSizeIterator<Item = Row<'_>> {
        self.rows.iter().map(|(tid, bytes)| Row {
            tid: *tid,
            tuple: HeapTuple::parse(bytes).expect("the tuple was parsed before it was copied"),
        })
    }
}

impl Table {
    /// Samples blocks and rows as `ANALYZE` does.
    ///
    /// # Errors
    /// If the stream cannot be opened, or fails as a whole.
    pub fn sample(
        &self,
        sample: &SampleOptions,
        options: &StreamOptions,
    ) -> Result<Sample, readstream::Error> {
        let &SampleOptions { blocks, rows, seed } = sample;
        let (fork, mut random) = (self.source.fork(), Rng::with_seed(seed));
        let chosen = choose_blocks(blocks, fork.block_count(), random.fork());
        let options = options.clone().full_scan(true).pool_ring(true);
        // If at least half of the blocks are sampled, it is faster to let the kernel read ahead
        // across the gaps than to skip them.
        let is_dense = blocks >= (fork.block_count() / 2).into();
        let mut stream = options.sequential(is_dense).open(&self.source, chosen)?;

        let mut reservoir = Reservoir { kept: Vec::new(), size: rows, offered: 0, random };
        let (mut visibility, mut findings) = (self.visibility(), fork.findings().clone());
        let (mut sampled_blocks, mut dead, mut unknown) = (0, 0, UnknownRows::default());
        while let Some(page) = stream.next_page().transpose() {
            let page = match page {
                Ok(page) => page,
                Err(error) => {
                    fork.read_error(error).record(&mut findings)?;
                    continue;
                }
            };
            let parsed = parse_verified(&page);
            let mut live = Vec::with_capacity(parsed.line_pointers().len());
            match classify_rows(parsed, &mut visibility, &mut live) {
                Ok((dead_here, unknown_here)) => {
                    unknown += unknown_here;
                    (sampled_blocks, dead) = (sampled_blocks + 1, dead + dead_here);
                    for (offset, tuple) in live {
                        reservoir
                            .offer(|| (Tid { block: page.block(), offset }, tuple.bytes().into()));
                    }
                }
                Err(why) => findings.problems.push(page_problem(fork, page.block(), &why)),
            }
        }
        // Like `acquire_sample_rows`, assume that the other blocks hold as many rows on average.
        let scale = |seen: u64| {
            let (sampled, all) = (u128::from(sampled_blocks), u128::from(fork.block_count()));
            (u128::from(seen) * all + sampled / 2).checked_div(sampled).unwrap_or(0) as u64
        };
        reservoir.kept.sort_unstable_by_key(|&(tid, _)| tid);
        Ok(Sample {
            sampled_blocks,
            estimated_live_rows: scale(reservoir.offered),
            estimated_dead_rows: scale(dead),
            estimated_unknown: UnknownRows {
                counted_live: scale(unknown.counted_live),
                counted_dead: scale(unknown.counted_dead),
            },
            findings,
            io: IoReport::of(&stream),
            rows: reservoir.kept,
        })
    }
}

/// Puts a page's visible tuples into `live`, and returns the numbers of dead and unknown tuples.
/// Follows `heapam_scan_analyze_next_tuple`.
fn classify_rows<'a>(
    page: Page<'a>,
    visibility: &mut Visibility,
    live: &mut Vec<(u16, HeapTuple<'a>)>,
) -> Result<(u64, UnknownRows), HeapPageError> {
    let mut dead = page.line_pointers().filter(|pointer| pointer.is_dead()).count() as u64;
    let mut unknown = UnknownRows::default();
    for tuple in HeapPage::parse(page)?.tuples() {
        let (number, tuple) = tuple?;
        let verdict = visibility.verdict(tuple).map_err(|why| why.at(number))?;
        unknown.count(verdict);
        live.extend(verdict.is_visible().then_some((number, tuple)));
        dead += u64::from(!verdict.is_live());
    }
    Ok((dead, unknown))
}

/// Chooses `wanted` of the first `count` blocks, in ascending order. Every such set of blocks is
/// equally likely. This is Knuth's Algorithm S, as in `BlockSampler_Next`.
fn choose_blocks(
    mut wanted: u64,
    count: BlockNumber,
    mut random: Rng,
) -> impl Iterator<Item = BlockNumber> {
    (0..count).filter(move |block| {
        let is_chosen = u64::from(random.u32(..count - block)) < wanted;
        wanted -= u64::from(is_chosen);
        is_chosen
    })
}

/// Keeps `size` of the items that are offered, each with the same probability.
///
/// This is Algorithm R. The server's `reservoir_get_next_S` uses Vitter's Algorithm Z, which has
/// the same distribution and needs fewer random numbers.
struct Reservoir<T> {
    kept: Vec<T>,
    size: u64,
    offered: u64,
    random: Rng,
}

impl<T> Reservoir<T> {
    #[inline]
    fn offer(&mut self, item: impl FnOnce() -> T) {
        self.offered += 1;
        if self.offered <= self.size {
            self.kept.push(item());
        } else if self.size > 0
            && let place = self.random.u64(..self.offered)
            && place < self.size
        {
            self.kept[place as usize] = item();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In 4,000 choices of 5 items from 20, each item should be chosen about 1,000 times, with a
    /// standard deviation of 27.
    fn assert_uniform(choose: impl Fn(Rng) -> Vec<u32>) {
        let mut times = [0; 20];
        for seed in 0..4000 {
            let chosen = choose(Rng::with_seed(seed));
            assert_eq!(chosen.len(), 5);
            chosen.into_iter().for_each(|it| times[it as usize] += 1);
        }
        assert!(times.iter().all(|times| (880..1120).contains(times)), "{times:?}");
    }

    #[test]
    fn every_block_has_the_same_chance() {
        assert_uniform(|random| choose_blocks(5, 20, random).collect());
    }

    #[test]
    fn every_row_has_the_same_chance() {
        assert_uniform(|random| {
            let mut reservoir = Reservoir { kept: Vec::new(), size: 5, offered: 0, random };
            (0..20).for_each(|row| reservoir.offer(|| row));
            reservoir.kept
        });
    }
}
