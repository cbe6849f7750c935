//! Dot products whose answers follow from the rules by hand.

use crate::support::{Rig, shape, wrap};
use half::{bf16, f16};
use warpguard_cpu::CpuDevice;
use warpguard_device::{FaultKind, TensorCores};

/// Every row of A and column of B is the same, so each result is the one dot product.
fn dot(cores: TensorCores, [input, sum]: [&str; 2], terms: &[(f32, f32)], c: f32) -> u32 {
    let (k, results) = (
        if input == "tf32" { 8 } else { 16 },
        if sum == "f16" { "%r, %a" } else { "%r, %a, %b, %c" },
    );
    let sums = vec!["%f4"; results.split(',').count()].join(", ");
    let ptx = wrap(
        "",
        &format!(
            ".reg .b32 %f<5>; and.b32 %a, %t, 3; mad.wide.u32 %x, %a, 4, %out;
            ld.global.b32 %f0, [%x]; ld.global.b32 %f1, [%x+16]; ld.global.b32 %f2, [%x+32];
            ld.global.b32 %f3, [%x+48]; ld.global.b32 %f4, [%out+64];
            mma.sync.aligned.m16n8k{k}.row.col.{sum}.{input}.{input}.{sum}
                {{{results}}}, {{%f0, %f0, %f1, %f1}}, {{%f2, %f3}}, {{{sums}}};"
        ),
    );
    let encode = |format: &str, value: f32| match format {
        "f16" => f16::from_f32(value).to_le_bytes().to_vec(),
        "bf16" => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    let term = |at: usize| terms.get(at).copied().unwrap_or_default();
    let factors = (0..k).map(|at| term(at).0).chain((0..k).map(|at| term(at).1));
    let mut bytes: Vec<u8> =
        factors.flat_map(|factor| encode(input, factor)).chain(encode(sum, c).repeat(2)).collect();
    bytes.resize(128, 0);
    let words: Vec<u32> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let rig = Rig::on(CpuDevice::new(1).unwrap().with_tensor_cores(cores), &ptx);
    let found = rig.try_run("k", shape(1, 32), &words).unwrap();
    assert!(found.iter().all(|result| *result == found[0]));
    found[0]
}

fn two(exponent: i32) -> f32 {
    2f64.powi(exponent) as f32
}

#[test]
fn terms_are_cut_below_the_largest_and_the_sum_toward_zero() {
    use TensorCores::*;
    for input in ["f16", "bf16", "tf32"] {
        let sum =
            |cores, terms: &[(f32, f32)], c| f32::from_bits(dot(cores, [input, "f32"], terms, c));
        let small = |bits: i32| [(two(-13), two(13 - bits)); 4];
        assert_eq!(sum(Hopper, &[(2.0, 3.0), (-1.5, 4.0), (0.5, 0.5)], 10.0), 10.25);
        assert_eq!(
            [Hopper, Ampere].map(|cores| sum(cores, &small(25), 1.0)),
            [1.0 + two(-23), 1.0]
        );
        assert_eq!(sum(Ampere, &small(24), 1.0), 1.0 + two(-22));
        assert_eq!(sum(Hopper, &small(25)[..3], 1.0), 1.0);
        assert_eq!(sum(Hopper, &small(25)[..1], -1.0), -1.0 + two(-24));
        // The exponent of 1.5 x 1.5 counts as 0, and that of 2.25 x 1 as 1.
        let cancelled = |a, b| sum(Hopper, &[(a, b), (-a, b), small(25)[0]], 0.0);
        assert_eq!([cancelled(1.5, 1.5), cancelled(2.25, 1.0)], [two(-25), 0.0]);
    }
}

#[test]
fn special_values_and_narrow_sums() {
    let of = |types, terms: &[(f32, f32)], c| dot(TensorCores::Hopper, types, terms, c);
    let (infinity, wide) = (f32::INFINITY, ["bf16", "f32"]);
    assert_eq!(of(wide, &[(infinity, 0.0)], 1.0), 0x7FFF_FFFF);
    assert_eq!(of(wide, &[(infinity, 1.0)], -infinity), 0x7FFF_FFFF);
    assert_eq!(of(wide, &[(infinity, -2.0), (two(127), two(127))], 1.0), (-infinity).to_bits());
    assert_eq!(of(wide, &[(two(100), two(28))], 0.0), infinity.to_bits());
    assert_eq!(of(wide, &[(two(100), two(100)), (-two(100), two(100))], 0.0), 0);
    assert_eq!(of(wide, &[(two(-130), two(-10))], 0.0), two(-140).to_bits());
    assert_eq!(
        of(["tf32", "f32"], &[(1.0 + two(-10) + two(-11), 1.0)], 0.0),
        (1.0 + two(-10)).to_bits()
    );

    let half = |terms: &[(f32, f32)], c| of(["f16"; 2], terms, c) as u16;
    assert_eq!([1.0, 3.0].map(|factor| half(&[(factor, two(-11))], 1.0)), [0x3C00, 0x3C02]);
    assert_eq!([half(&[(256.0, 256.0)], 0.0), half(&[(f32::NAN, 1.0)], 0.0)], [0x7C00, 0x7FFF]);
    assert_eq!(half(&[(two(-12), two(-12))], 0.0), 1);
}

#[test]
fn a_part_of_a_warp_is_stopped() {
    let body =
        "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r, %a}, {%t, %t}, {%t}, {%t, %t};";
    let error = Rig::new(&wrap("", body)).try_run("k", shape(1, 16), &[0; 32]).unwrap_err();
    assert!(
        matches!(error, warpguard_device::Error::Fault { kind: FaultKind::IllegalInstruction, .. }),
        "{error}"
    );
}
