//! What nvcc makes of ordinary sources, optimised and with `-G`.

use crate::support::{Rig, cuda, shape};
use warpguard_device::{Device, LaunchShape};

fn builds() -> [Rig; 2] {
    [&[][..], &["-G"]].map(|flags| Rig::new(&cuda("programs.cu", flags)))
}

#[test]
fn cub_sorts_and_scans_a_block() {
    let keys: Vec<u32> = (1..=288u32).map(|i| i.wrapping_mul(0x9E37_79B9)).collect();
    let mut expected = keys.clone();
    expected.sort_unstable();
    for at in 1..expected.len() {
        expected[at] = expected[at].wrapping_add(expected[at - 1]);
    }
    for rig in builds() {
        for seed in [0, 1] {
            rig.device.reorder(seed);
            assert_eq!(rig.try_run("sort_and_scan", shape(1, 96), &keys).unwrap(), expected);
        }
    }
}

#[test]
fn a_cooperative_grid_synchronises() {
    let words: Vec<u32> = (0..150 * 64).collect();
    let expected = (0..3).fold(words.clone(), |words, _| {
        words.rchunks(8).flat_map(|tile| [tile.iter().sum(); 8]).collect()
    });
    for rig in builds() {
        let shape = LaunchShape { cooperative: true, ..shape(150, 64) };
        assert_eq!(rig.try_run("mirror", shape, &words).unwrap(), expected);
    }
}

#[test]
fn functions_recurse_and_take_structures_through_pointers() {
    let steps = |t: u32| t / 2 + 1 + (0..t).rev().step_by(2).sum::<u32>();
    for rig in builds() {
        rig.check("calls", 90, |t| {
            10000 * steps(t) + if t % 2 == 0 { 100 + t / 2 } else { 300 + t }
        });
    }
}
