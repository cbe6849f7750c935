//! The contents that each `fill` generates.

use crate::Folder;

fn generate(buffers: &str) -> Vec<u8> {
    Folder::new().contents(buffers).unwrap()
}

fn doubles(keys: &str) -> Vec<f64> {
    let bytes = generate(&format!("a = {{ dtype = 'f64', shape = 100_000, {keys} }}"));
    bytes.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes)).collect()
}

fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    (mean, (values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt())
}

#[test]
fn uniform_floats_cover_their_range() {
    let values = doubles("fill = 'uniform', low = -2, high = 4");
    assert!(values.iter().all(|value| (-2.0..=4.0).contains(value)));
    let (mean, deviation) = mean_and_deviation(&values);
    assert!((mean - 1.0).abs() < 0.03 && (deviation - 3f64.sqrt()).abs() < 0.02);
}

#[test]
fn normal_floats_have_their_mean_spread_and_tails() {
    let values = doubles("fill = 'normal', mean = 5, std = 2");
    let (mean, deviation) = mean_and_deviation(&values);
    assert!((mean - 5.0).abs() < 0.03 && (deviation - 2.0).abs() < 0.02);
    let beyond_two_sigma = values.iter().filter(|value| (*value - 5.0).abs() > 4.0).count();
    assert!((4300..4800).contains(&beyond_two_sigma), "{beyond_two_sigma}");
}

#[test]
fn uniform_integers_include_both_ends() {
    let mut values =
        generate("a = { dtype = 'i8', shape = 200, fill = 'uniform', low = -1, high = 1 }");
    values.sort();
    values.dedup();
    assert_eq!(values, [0, 1, 255]);
    let widest = "a = { dtype = 'u64', shape = 99, fill = 'uniform', high = 0xFFFFFFFFFFFFFFFF }";
    assert!(generate(widest).chunks(8).any(|value| value[7] >= 0x80));
}

#[test]
fn a_buffer_does_not_depend_on_the_others() {
    let random = "{ dtype = 'f32', shape = 8, fill = 'normal' }";
    let alone = generate(&format!("a = {random}"));
    assert_eq!(generate(&format!("b = {random}\na = {random}")), alone);
    assert_ne!(generate("a = { dtype = 'f32', shape = 8, fill = 'normal', seed = 1 }"), alone);
}

#[test]
fn a_buffer_of_several_pieces_has_no_seam() {
    let bytes = generate("a = { dtype = 'u64', shape = 2_200_000, fill = 'iota' }");
    let values = bytes.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
    assert!(values.eq(0..2_200_000));
}
