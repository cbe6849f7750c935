//! Formats times, sizes, energies and counts for display.

/// Formats `value` in the largest of `units` that it reaches. Each unit is `step` times the one
/// before.
fn scaled(value: f64, step: f64, units: &[&str]) -> String {
    let index = (0..units.len()).rfind(|&power| value >= step.powi(power as i32)).unwrap_or(0);
    let value = value / step.powi(index as i32);
    let digits = if index == 0 || value >= 100.0 { 0 } else { 1 + usize::from(value < 10.0) };
    format!("{value:.digits$} {}", units[index]).trim_end().to_owned()
}

pub fn time(nanos: u64) -> String {
    scaled(nanos as f64, 1e3, &["ns", "µs", "ms", "s"])
}

pub fn bytes(count: u64) -> String {
    scaled(count as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn energy(joules: f64) -> String {
    scaled(joules * 1e6, 1e3, &["µJ", "mJ", "J", "kJ"])
}

/// Formats a count with commas between thousands.
pub fn count(value: u64) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", count(value / 1000), value % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn three_digits_are_shown() {
        assert_eq!(
            [0, 999, 1234, 45_600, 7_890_000_000_000].map(time),
            ["0 ns", "999 ns", "1.23 µs", "45.6 µs", "7890 s"]
        );
        assert_eq!((bytes(1536), count(1_002_003)), ("1.50 KiB".into(), "1,002,003".into()));
    }
}
