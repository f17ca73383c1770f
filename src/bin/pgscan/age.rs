//! The age of a copy, and the limit that `--max-age` sets on it.

use std::time::{Duration, SystemTime};

use jiff::Span;
use jiff::civil::date;
use pagefile::Cluster;
use pgscan::json::timestamp;

use crate::output::count;

/// Describes a copy's age, as in `9 hours old`.
pub fn describe(cluster: &Cluster) -> String {
    match SystemTime::now().duration_since(cluster.as_of).map(|it| it.as_secs() / 60) {
        Err(_) => "ahead of this machine's clock".to_owned(),
        Ok(minutes) if minutes < 2 * 60 => format!("{} old", count(minutes, "minute")),
        Ok(minutes) if minutes < 48 * 60 => format!("{} old", count(minutes / 60, "hour")),
        Ok(minutes) => format!("{} old", count(minutes / (24 * 60), "day")),
    }
}

/// The value of `--max-age`.
#[derive(Clone)]
pub struct MaxAge {
    duration: Duration,
    /// The duration as the user typed it.
    text: String,
}

impl MaxAge {
    /// Months and years have no fixed length, so they are counted from 1 January of a common year.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let span = text.trim().parse::<Span>().ok();
        let signed = span.and_then(|it| it.to_duration(date(2001, 1, 1)).ok());
        let duration = signed.and_then(|it| it.try_into().ok()).ok_or(
            "expected whole numbers with units, largest unit first, such as 36h, 7d or '1d 12h'",
        )?;
        Ok(Self { duration, text: text.trim().to_owned() })
    }

    pub fn why_exceeded(&self, cluster: Option<&Cluster>) -> Option<String> {
        let Some(cluster) = cluster else {
            return Some("the age of a single file is unknown, so it cannot meet --max-age".into());
        };
        let age = SystemTime::now().duration_since(cluster.as_of).ok()?;
        let (as_of, text) = (timestamp(cluster.as_of), &self.text);
        (age > self.duration)
            .then(|| format!("the copy is from {as_of}, older than --max-age {text}"))
    }
}
