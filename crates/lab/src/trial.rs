//! Compares several ways of doing one job, in paired rounds.
//!
//! A machine's speed drifts by more than many of the differences that we want to see. So a trial
//! runs in rounds. In each round every cell runs once, in a new random order. A ratio is computed
//! within each round, and the median of those ratios is reported.

use std::fmt;
use std::time::{Duration, Instant};

use crate::{Sample, Table};

/// This many rounds can show a difference of a few percent.
const MAX_ROUNDS: usize = 101;

/// Several ways of doing one job.
pub struct Trial<'a> {
    case: String,
    bytes: Option<u64>,
    pub(crate) times: usize,
    before_each: Box<dyn Fn() + 'a>,
    cells: Vec<(Cell, Box<dyn FnMut() -> Sample + 'a>)>,
}

/// One way of doing a trial's job.
#[derive(Debug)]
pub struct Cell {
    name: String,
    comparisons: Vec<(String, Option<Goal>)>,
    samples: Vec<Sample>,
}

/// The target for a cell, relative to another cell.
#[derive(Clone, Copy, Debug)]
pub enum Goal {
    /// At least this many times its speed.
    Speed(f64),
    /// At most this many times its time.
    Time(f64),
    /// At most 1.05 times its time, with the interval under 1.15.
    NoLoss,
}

/// The samples of a trial.
#[derive(Debug)]
pub struct Outcome {
    case: String,
    bytes: Option<u64>,
    cells: Vec<Cell>,
}

impl<'a> Trial<'a> {
    /// Returns an empty trial. The first cell that is added becomes its baseline.
    pub fn new(case: impl Into<String>) -> Self {
        Self {
            case: case.into(),
            bytes: None,
            times: 1,
            before_each: Box::new(|| ()),
            cells: Vec::new(),
        }
    }

    /// Sets the number of bytes that each cell reads, which adds a column for the throughput.
    #[must_use]
    pub fn bytes(self, bytes: u64) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    /// Multiplies the number of rounds, so that a small difference can be seen.
    #[must_use]
    pub fn finer(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Sets a function that is called before each run of each cell, and is not timed.
    #[must_use]
    pub fn before_each(self, prepare: impl Fn() + 'a) -> Self {
        Self { before_each: Box::new(prepare), ..self }
    }

    /// Adds a cell. `run` does the job once, and panics if the answer is wrong.
    pub fn cell(&mut self, name: impl Into<String>, run: impl FnMut() -> Sample + 'a) -> &mut Cell {
        let cell = Cell { name: name.into(), comparisons: Vec::new(), samples: Vec::new() };
        self.cells.push((cell, Box::new(run)));
        &mut self.cells.last_mut().expect("it has just been added").0
    }

    /// Runs at least `min_rounds` rounds, and continues until `min_time` has passed.
    pub(crate) fn run(mut self, min_rounds: usize, min_time: Duration) -> Outcome {
        let (began, mut rounds) = (Instant::now(), 0);
        let mut order: Vec<_> = (0..self.cells.len()).collect();
        while rounds < min_rounds || (rounds < MAX_ROUNDS && began.elapsed() < min_time) {
            fastrand::shuffle(&mut order);
            for &index in &order {
                (self.before_each)();
                let (cell, run) = &mut self.cells[index];
                cell.samples.push(run());
            }
            rounds += 1;
        }
        let cells = self.cells.into_iter().map(|(cell, _)| cell).collect();
        Outcome { case: self.case, bytes: self.bytes, cells }
    }
}

impl fmt::Debug for Trial<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trial").field("case", &self.case).finish_non_exhaustive()
    }
}

impl Cell {
    /// Compares this cell with the cell named `prefix` instead of the baseline. If there is no such
    /// cell, the fastest one whose name starts with `prefix` is used. Each call adds a row.
    pub fn against(&mut self, prefix: &str, goal: impl Into<Option<Goal>>) -> &mut Self {
        self.comparisons.push((prefix.into(), goal.into()));
        self
    }

    fn seconds(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(|sample| sample.elapsed.as_secs_f64())
    }

    fn median_seconds(&self) -> f64 {
        Median::of(self.seconds()).value
    }

    /// The kernel counts user and system time in ticks, so only their mean is meaningful.
    fn mean(&self, of: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let sum: Option<f64> = self.samples.iter().map(of).sum();
        Some(sum? / self.samples.len() as f64)
    }
}

impl Goal {
    fn is_met(self, speed_up: Median) -> bool {
        match self {
            Self::Speed(least) => speed_up.value >= least,
            Self::Time(most) => 1.0 / speed_up.value <= most,
            Self::NoLoss => {
                Self::Time(1.05).is_met(speed_up)
                    && speed_up.interval.is_some_and(|(low, _)| 1.0 / low < 1.15)
            }
        }
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Speed(least) => write!(f, "{least}x the speed"),
            Self::Time(most) => write!(f, "{most}x the time"),
            Self::NoLoss => f.write_str("no loss"),
        }
    }
}

impl Outcome {
    /// The median throughput of a cell, in MiB a second.
    pub fn throughput(&self, name: &str) -> f64 {
        let cell = self.cells.iter().find(|cell| cell.name == name).expect("no such cell");
        self.throughput_of(cell).expect("the trial's bytes were not given")
    }

    /// The case, the name and the median milliseconds of each cell.
    pub(crate) fn medians(&self) -> impl Iterator<Item = (&str, &str, f64)> {
        self.cells.iter().map(|cell| (&*self.case, &*cell.name, cell.median_seconds() * 1000.0))
    }

    fn throughput_of(&self, cell: &Cell) -> Option<f64> {
        Some(self.bytes? as f64 / f64::from(1 << 20) / cell.median_seconds())
    }

    pub(crate) fn table(&self) -> Table {
        let columns = "cell|runs|ms|MiB/s|user ms|system ms|system calls|against|speed-up\
                       |95% from|95% to|target|result";
        let mut table = Table::new(&self.case, columns.split('|'));
        for cell in &self.cells {
            let peers =
                cell.comparisons.iter().map(|(prefix, goal)| (self.fastest(prefix, cell), *goal));
            let mut rows: Vec<_> = peers
                .filter_map(|(peer, goal)| match peer {
                    Some(peer) => Some(comparison(cell, peer, goal)),
                    None => goal.map(|goal| {
                        ["", "", "", "", &goal.to_string(), "no peer"].map(String::from)
                    }),
                })
                .collect();
            if rows.iter().all(|[peer, ..]| peer.is_empty()) {
                rows.insert(0, comparison(cell, &self.cells[0], None));
            }
            rows.into_iter().for_each(|row| table.row(self.costs(cell).into_iter().chain(row)));
        }
        table
    }

    fn fastest(&self, prefix: &str, other_than: &Cell) -> Option<&Cell> {
        let is_peer = |it: &&Cell| it.name.starts_with(prefix) && it.name != other_than.name;
        let peers = self.cells.iter().filter(is_peer);
        let namesake = peers.clone().find(|it| it.name == prefix);
        namesake.or(peers.min_by(|a, b| a.median_seconds().total_cmp(&b.median_seconds())))
    }

    fn costs(&self, cell: &Cell) -> [String; 7] {
        let cpu = |kind: usize| cell.mean(|it| Some(it.cpu?[kind].as_secs_f64() * 1000.0));
        [
            cell.name.clone(),
            cell.samples.len().to_string(),
            number(Some(cell.median_seconds() * 1000.0), 2),
            number(self.throughput_of(cell), 0),
            number(cpu(0), 1),
            number(cpu(1), 1),
            number(cell.mean(|it| Some(it.system_calls? as f64)), 0),
        ]
    }
}

fn comparison(cell: &Cell, peer: &Cell, goal: Option<Goal>) -> [String; 6] {
    if cell.name == peer.name {
        return Default::default();
    }
    let speed_up = Median::of(peer.seconds().zip(cell.seconds()).map(|(theirs, own)| theirs / own));
    [
        peer.name.clone(),
        number(Some(speed_up.value), 3),
        number(speed_up.interval.map(|(low, _)| low), 3),
        number(speed_up.interval.map(|(_, high)| high), 3),
        goal.map(|goal| goal.to_string()).unwrap_or_default(),
        goal.map_or("", |goal| verdict(goal.is_met(speed_up))).into(),
    ]
}

/// Returns the word that shows whether a target is met.
pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "MISSED" }
}

fn number(value: Option<f64>, decimals: usize) -> String {
    value.map(|value| format!("{value:.decimals$}")).unwrap_or_default()
}

/// The maximum probability that an interval does not contain the true median.
const RISK: f64 = 0.05;

/// The median of some values.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Median {
    value: f64,
    /// The 95% confidence interval, which needs at least six values.
    interval: Option<(f64, f64)>,
}

impl Median {
    /// The interval comes from the sign test, which assumes nothing about the distribution of the
    /// noise, only that each value is below the true median with a probability of one half.
    fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let (count, last) = (sorted.len(), sorted.len() - 1);
        // These are the probabilities that exactly `rank` values, and that at most `rank` values,
        // are below the median. The first is kept as a logarithm, because it starts too small for a
        // float.
        let (mut exactly, mut at_most) = (-(count as f64), 0.0);
        let safe_ranks = (0..count).take_while(|&rank| {
            at_most += exactly.exp2();
            exactly += ((count - rank) as f64 / (rank + 1) as f64).log2();
            2.0 * at_most <= RISK
        });
        Self {
            value: sorted[last / 2].midpoint(sorted[last.div_ceil(2)]),
            interval: safe_ranks.last().map(|rank| (sorted[rank], sorted[last - rank])),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn ratios_are_paired_so_that_drift_cancels() {
        // The machine is another ten times slower in each round.
        let runs = Cell::new(0);
        let taking = |millis: u64| {
            let runs = &runs;
            move || {
                let round = runs.replace(runs.get() + 1) / 4;
                Sample::reported(Duration::from_millis(millis * 10u64.pow(round)))
            }
        };
        let mut trial = Trial::new("case");
        trial.cell("base", taking(100));
        trial.cell("peer, slow", taking(400));
        trial.cell("peer, fast", taking(200));
        trial
            .cell("ours", taking(110))
            .against("peer", Goal::Speed(1.8))
            .against("base", Goal::NoLoss);
        let table = trial.run(7, Duration::ZERO).table().markdown();
        for row_end in [
            "| base | 0.250 | 0.250 | 0.250 |  |  |",
            "| peer, fast | 1.818 | 1.818 | 1.818 | 1.8x the speed | met |",
            "| base | 0.909 | 0.909 | 0.909 | no loss | MISSED |",
        ] {
            assert!(table.lines().any(|row| row.ends_with(row_end)), "{row_end} in\n{table}");
        }
    }

    /// The ranks are those of the printed tables of the sign test.
    #[test]
    fn intervals_have_the_ranks_of_the_sign_test() {
        let of = |count: u32| Median::of((1..=count).rev().map(f64::from));
        assert_eq!(of(5), Median { value: 3.0, interval: None });
        assert_eq!(of(6), Median { value: 3.5, interval: Some((1.0, 6.0)) });
        assert_eq!(of(9).interval, Some((2.0, 8.0)));
        assert_eq!(of(20).interval, Some((6.0, 15.0)));
        assert_eq!(of(100).interval, Some((40.0, 61.0)));
        // The normal approximation gives 1,000 minus 1.96 times the square root of 500.
        assert_eq!(of(2000).interval, Some((956.0, 1045.0)));
    }
}
