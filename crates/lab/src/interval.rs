//! Medians and their confidence intervals.

/// The maximum probability that an interval does not contain the true median.
const RISK: f64 = 0.05;

/// The median of some values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Median {
    pub value: f64,
    /// The 95% confidence interval, which needs at least six values.
    pub interval: Option<(f64, f64)>,
}

impl Median {
    /// The interval comes from the sign test, which assumes nothing about the distribution of the
    /// noise, only that each value is below the true median with a probability of one half.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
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
    use super::*;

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
