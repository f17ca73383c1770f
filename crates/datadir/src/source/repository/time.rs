//! Parses the times that backup tools write.

use std::time::{Duration, SystemTime};

pub(super) fn from_unix_seconds(seconds: u32) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.into())
}

/// Parses a time in UTC or with an offset, such as `2026-01-31 02:00:07.5+01:00`.
pub(crate) fn parse(text: &str) -> Option<SystemTime> {
    let text = text.replace(" UTC", "Z").replace(" GMT", "Z").replace(" +", "+").replace(" -", "-");
    let seconds = text.parse::<jiff::Timestamp>().ok()?.as_second();
    seconds.try_into().ok().map(from_unix_seconds)
}
