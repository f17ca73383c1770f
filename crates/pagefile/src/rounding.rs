//! Rounding as `pgstattuple` does it.

/// The server prints the value and reads it back. Scaling by 100 would round some values otherwise.
pub fn two_decimals(value: f64) -> f64 {
    format!("{value:.2}").parse().unwrap_or(value)
}
