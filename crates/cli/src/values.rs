//! Parsers for the values of flags.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::ops::Range;
use std::time::Duration;

/// A parser that accepts one of `all`, by the name that it displays.
pub fn one_of<T: std::fmt::Display + Copy + Send + Sync + 'static>(
    all: &'static [T],
) -> impl TypedValueParser<Value = T> {
    let names = all.iter().map(|item| &*item.to_string().leak());
    PossibleValuesParser::new(names)
        .try_map(|name| all.iter().copied().find(|item| item.to_string() == name).ok_or("unknown"))
}

/// Parses a fraction such as `0.2`, or a percentage such as `20%`.
fn fraction(text: &str) -> Option<f64> {
    match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0).ok(),
        None => text.parse().ok(),
    }
}

/// Added time, as a share of the plain run's. It may be above 100%.
pub fn overhead(text: &str) -> Result<f64, String> {
    let value = fraction(text).filter(|value| value.is_finite() && *value >= 0.0);
    value.ok_or("give the added time as a fraction, such as 0.2, or 20%".into())
}

/// A share from 0 to 100%.
pub fn share(text: &str) -> Result<f64, String> {
    fraction(text)
        .filter(|value| (0.0..=1.0).contains(value))
        .ok_or("give a fraction from 0 to 1, such as 0.05, or 5%".into())
}

pub fn confidence(text: &str) -> Result<f64, String> {
    fraction(text)
        .filter(|value| (0.5..=0.999_999).contains(value))
        .ok_or("give a level from 50% to 99.9999%, such as 0.99 or 99%".into())
}

/// A launch's number, and after a colon perhaps a replica's. The second replica is the default.
pub fn plant(text: &str) -> Result<warpguard_protect::Plant, String> {
    let (launch, replica) = text.split_once(':').unwrap_or((text, "1"));
    match (launch.parse(), replica.parse()) {
        (Ok(launch), Ok(replica @ 0..=2)) => Ok(warpguard_protect::Plant { launch, replica }),
        _ => Err("give a launch's number, and perhaps a replica from 0 to 2, such as 500 or 500:0"
            .into()),
    }
}

pub fn whole_percent(text: &str) -> Result<u8, String> {
    let percent = 100.0 * share(text)?;
    let whole = (percent - percent.round()).abs() < 1e-9 && (0.5..99.5).contains(&percent);
    whole
        .then_some(percent.round() as u8)
        .ok_or_else(|| "give a whole percentage from 1% to 99%".into())
}

pub fn margin(text: &str) -> Result<f64, String> {
    share(text).and_then(|value| {
        if (1e-6..=0.5).contains(&value) {
            Ok(value)
        } else {
            Err("give a margin from 0.000001 to 0.5".into())
        }
    })
}

pub fn tolerance(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value >= 0.0)
        .ok_or("give a number that is 0 or more, such as 1e-5".into())
}

/// A number with its unit, such as `5ms`.
pub fn time(text: &str) -> Result<Duration, String> {
    let units = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("µs", 1e-6),
        ("μs", 1e-6),
        ("ms", 1e-3),
        ("s", 1.0),
        ("min", 60.0),
        ("h", 3600.0),
    ];
    let in_unit = |(unit, size): &(&str, f64)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * size)
    };
    let seconds = units.iter().find_map(in_unit).or((text == "0").then_some(0.0));
    let seconds = seconds.filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or(
        "give a time with its unit, such as 500ns, 2us, 5ms, 1.5s or 10min, up to 277h".into(),
    )
}

/// Bytes, such as `4096`, `64K` or `16MiB`. Units are powers of 1024.
pub fn size(text: &str) -> Result<u32, String> {
    let (digits, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = unit.trim().to_ascii_lowercase();
    let power = ["", "k", "m"]
        .iter()
        .position(|prefix| *prefix == unit.trim_end_matches('b').trim_end_matches('i'));
    let bytes = digits
        .parse::<u32>()
        .ok()
        .zip(power)
        .and_then(|(count, power)| count.checked_mul(1 << (10 * power)));
    bytes
        .filter(|bytes| (1..=1000 << 20).contains(bytes))
        .ok_or("give bytes, such as 4096, 64K or 16M, up to 1000M".into())
}

/// A whole number, also as `2e9`.
pub fn steps(text: &str) -> Result<u64, String> {
    let count = text
        .parse::<f64>()
        .ok()
        .filter(|count| (1.0..=1e15).contains(count) && count.fract() == 0.0);
    count
        .map(|count| count as u64)
        .ok_or("give a whole number up to 1e15, such as 5000000 or 2e9".into())
}

/// `A..B` without B, `A..=B` with it, `A..`, `..B`, or one number.
pub fn launches(text: &str) -> Result<Range<u64>, String> {
    let number = |digits: &str, default: u64| {
        if digits.is_empty() { Some(default) } else { digits.parse::<u64>().ok() }
    };
    let parse = || match text.split_once("..") {
        None => text.parse().ok().map(|only: u64| only..only.saturating_add(1)),
        Some((start, end)) => Some(
            number(start, 0)?..match end.strip_prefix('=') {
                Some(last) => last.parse::<u64>().ok()?.saturating_add(1),
                None => number(end, u64::MAX)?,
            },
        ),
    };
    parse().filter(|range| !range.is_empty()).ok_or(
        "launches count from 0, and a range leaves out its end: give 3, 3..7, 3..=6 or 3..".into(),
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn ranges_and_shares_take_their_usual_forms() {
        let ranges =
            ["3", "3..7", "3..=7", "..2", "5.."].map(|text| super::launches(text).unwrap());
        assert_eq!(ranges, [3..4, 3..7, 3..8, 0..2, 5..u64::MAX]);
        assert!(["3..3", "a", "7..3", "-1"].iter().all(|text| super::launches(text).is_err()));
        assert_eq!(["0.25", "25%"].map(|text| super::share(text).unwrap()), [0.25; 2]);
        let times =
            ["500ns", "2us", "5 ms", "1.5s", "0"].map(|text| super::time(text).unwrap().as_nanos());
        assert_eq!(times, [500, 2000, 5_000_000, 1_500_000_000, 0]);
        assert!(["5", "-1ms", "nans", "1e99s"].iter().all(|text| super::time(text).is_err()));
        assert!(["5", "nan", "-0.1"].iter().all(|text| super::share(text).is_err()));
    }
}
