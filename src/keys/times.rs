//! Converts dates, times and intervals from text to the bytes that the server stores.

use jiff::civil::{Time, date};
use jiff::fmt::temporal::Pieces;
use pagefile::KeyType;

const MICROSECONDS_PER_DAY: i128 = 86_400_000_000;
/// The Gregorian calendar repeats after 400 years, which have this many days.
const DAYS_PER_CYCLE: i128 = 146_097;

/// Returns whether the server would read `text` in the session's time zone. We read it as UTC.
pub(super) fn lacks_zone(key_type: KeyType, text: &str) -> bool {
    match key_type {
        KeyType::TimestampTz => moment(text.trim()).is_some_and(|it| it.offset.is_none()),
        KeyType::TimeTz => !text.contains(['+', '-']),
        _ => false,
    }
}

struct Moment {
    /// The time since 2000-01-01 00:00, without the offset applied.
    microseconds: i128,
    /// The offset from UTC in microseconds, if the text has one.
    offset: Option<i128>,
}

/// Parses ISO 8601 with the server's range of years: up to seven digits, and the suffix `BC`.
fn moment(word: &str) -> Option<Moment> {
    let (word, is_bc) = word.strip_suffix(" BC").map_or((word, false), |word| (word, true));
    let (word, zone) = word.strip_suffix(" UTC").map_or((word, ""), |word| (word, "Z"));
    let (year, rest) = word.split_once('-').filter(|(year, _)| (4..=7).contains(&year.len()))?;
    let year = i128::from(year.parse::<u32>().ok().filter(|&year| year > 0)?);
    let year = if is_bc { 1 - year } else { year } - 2000;

    // jiff only knows years of four digits, so parse the same day in a 400-year cycle that it
    // knows.
    let rest = rest.replace(" +", "+").replace(" -", "-");
    let within_cycle = format!("{}-{rest}{zone}", 2000 + year.rem_euclid(400));
    let pieces = Pieces::parse(&within_cycle).ok()?;
    // jiff reads second 60 as 59, but the server carries it over into the next minute.
    let is_leap = rest.split(':').nth(2).is_some_and(|seconds| seconds.starts_with("60"));
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
    let nanoseconds = civil.duration_since(date(2000, 1, 1).into()).as_nanos()
        + i128::from(is_leap) * 1_000_000_000;
    let cycles = year.div_euclid(400) * DAYS_PER_CYCLE * MICROSECONDS_PER_DAY;
    Some(Moment {
        // Round half to even, like the `rint` in `ParseFractionalSecond`.
        microseconds: cycles + (nanoseconds + 499 + nanoseconds / 1000 % 2) / 1000,
        offset: pieces.to_numeric_offset().map(|it| i128::from(it.seconds()) * 1_000_000),
    })
}

/// Returns `Some(true)` for `infinity`, `Some(false)` for `-infinity`, and otherwise `None`.
fn infinity(word: &str) -> Option<bool> {
    let (is_positive, bare) = word.strip_prefix('-').map_or((true, word), |bare| (false, bare));
    bare.eq_ignore_ascii_case("infinity").then_some(is_positive)
}

pub(super) fn days(word: &str) -> Option<Vec<u8>> {
    let days = match infinity(word) {
        Some(true) => i32::MAX,
        Some(false) => i32::MIN,
        // A spreadsheet can add the time 00:00:00 to a date.
        None => Some(moment(word)?.microseconds)
            .filter(|it| it % MICROSECONDS_PER_DAY == 0)
            .and_then(|it| i32::try_from(it / MICROSECONDS_PER_DAY).ok())?,
    };
    Some(days.to_le_bytes().into())
}

/// Like `timestamp_in`, this ignores an offset if the type has no time zone.
pub(super) fn microseconds(word: &str, has_zone: bool) -> Option<Vec<u8>> {
    let microseconds = match infinity(word) {
        Some(true) => i64::MAX,
        Some(false) => i64::MIN,
        None => {
            let Moment { microseconds, offset } = moment(word)?;
            (microseconds - offset.filter(|_| has_zone).unwrap_or(0)).try_into().ok()?
        }
    };
    Some(microseconds.to_le_bytes().into())
}

/// Parses a decimal number of `unit`s, such as `-1.5`, and rounds the result.
fn scaled(number: &str, unit: i128) -> Option<i128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = i128::from(format!("{whole}{fraction}").parse::<i64>().ok()?);
    let divisor = 10_i128.pow(Some(fraction.len() as u32).filter(|&it| it <= 18)?);
    Some((2 * digits * unit + digits.signum() * divisor) / (2 * divisor))
}

/// Parses `H[:MM[:SS[.F]]]` with an optional sign, and returns microseconds.
fn clock(word: &str) -> Option<i128> {
    let mut parts = word.strip_prefix(['-', '+']).unwrap_or(word).split(':');
    let mut part = |unit: i128, limit: i128| {
        let text = Some(parts.next().unwrap_or("0"))
            .filter(|it| it.starts_with(|it: char| it.is_ascii_digit()));
        scaled(text.filter(|it| unit == 1_000_000 || !it.contains('.'))?, unit)
            .filter(|&it| it <= limit)
    };
    let sum = part(3_600_000_000, i128::MAX)?
        + part(60_000_000, 59 * 60_000_000)?
        + part(1_000_000, 60_000_000)?;
    parts.next().is_none().then_some(if word.starts_with('-') { -sum } else { sum })
}

/// Like `time_in`, this ignores an offset if the type has no time zone.
pub(super) fn time_of_day(word: &str, has_zone: bool) -> Option<Vec<u8>> {
    let (time, zone) = word.find(['+', '-']).map_or((word, "0"), |at| word.split_at(at));
    let time =
        clock(time.trim_end()).filter(|it| time.contains(':') && *it <= MICROSECONDS_PER_DAY)?;
    // As in `DecodeTimezone`, three or more digits without a colon end in the minutes.
    let is_compact = zone.len() > 3 && zone.is_ascii() && !zone.contains(':');
    let zone = &if is_compact {
        [&zone[..zone.len() - 2], &zone[zone.len() - 2..]].join(":")
    } else {
        zone.into()
    };
    let seconds_west = Some(-clock(zone)? / 1_000_000).filter(|it| it.abs() < 16 * 3600)?;
    let zone = has_zone.then_some((seconds_west as i32).to_le_bytes());
    Some((time as i64).to_le_bytes().into_iter().chain(zone.into_iter().flatten()).collect())
}

/// Parses the default `IntervalStyle`, as in `1 year 2 mons -3 days +04:05:06`.
pub(super) fn interval(text: &str) -> Option<Vec<u8>> {
    let (text, mut fields) = (text.to_ascii_lowercase(), [0_i128; 3]);
    let [time, days, months] = &mut fields;
    let mut words = text.split_whitespace().peekable();
    words.peek()?;
    while let Some(word) = words.next() {
        if let Some(is_positive) = infinity(word).filter(|_| word == text) {
            let [long, short] =
                if is_positive { [i64::MAX, i32::MAX.into()] } else { [i64::MIN, i32::MIN.into()] };
            [*time, *days, *months] = [long, short, short].map(i128::from);
        } else if word.contains(':') {
            *time += clock(word)?;
        } else {
            let whole = || word.parse::<i32>().ok().map(i128::from);
            match words.next()?.trim_end_matches('s') {
                "year" => *months += 12 * whole()?,
                "mon" | "month" => *months += whole()?,
                "week" => *days += 7 * whole()?,
                "day" => *days += whole()?,
                "hour" => *time += scaled(word, 3_600_000_000)?,
                "min" | "minute" => *time += scaled(word, 60_000_000)?,
                "sec" | "second" => *time += scaled(word, 1_000_000)?,
                _ => return None,
            }
        }
    }
    let [days, months] = [i32::try_from(*days).ok()?, i32::try_from(*months).ok()?];
    Some(
        [&i64::try_from(*time).ok()?.to_le_bytes()[..], &days.to_le_bytes(), &months.to_le_bytes()]
            .concat(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The server considers the two values of each pair equal.
    #[test]
    fn times_are_rounded_as_the_server_does() {
        for (text, same) in [
            ("2016-12-31 23:59:60", "2017-01-01 00:00:00"),
            ("2020-01-02 00:00:00.0000005", "2020-01-02 00:00:00"),
            ("2020-01-02 00:00:00.0000015", "2020-01-02 00:00:00.000002"),
            ("2020-01-02 01:00 +01", "2020-01-02 00:00:00+00"),
        ] {
            assert_eq!(
                microseconds(text, true).unwrap(),
                microseconds(same, true).unwrap(),
                "{text}"
            );
        }
        assert_eq!(
            time_of_day("03:00+0010", true).unwrap(),
            time_of_day("03:00:00+00:10", true).unwrap()
        );
    }
}
