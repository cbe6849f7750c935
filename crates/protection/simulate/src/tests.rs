//! Tests of the model against times worked out on paper, and of the rules of every schedule.

use crate::scheduler::{BlockRun, run};
use crate::simulation::share_within;
use crate::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use strum::VariantArray;

fn each_policy<T>(mut measure: impl FnMut(SchedulerPolicy) -> T) -> [T; 5] {
    std::array::from_fn(|index| measure(SchedulerPolicy::VARIANTS[index]))
}

/// An instruction takes a lone warp 10 ns, and an SM 1 ns. An SM holds two blocks of 1,024 threads.
fn gpu(sms: u32) -> Gpu {
    Gpu {
        name: "plain".into(),
        sms,
        threads: 2048,
        registers: 65536,
        shared_bytes: 1 << 16,
        blocks: 8,
        cores: 32,
        clock_mhz: 1000.0,
        bandwidth_gb_s: 100.0,
        instruction_cycles: 10.0,
        claim_us: 0.0,
        block_us: 0.0,
        launch_us: 5.0,
    }
}

fn launch(blocks: u64, threads: u64, instructions: f64) -> ModelledLaunch {
    ModelledLaunch {
        kernel: "k".into(),
        blocks,
        threads,
        registers: 16,
        shared_bytes: 0,
        instructions,
        bytes: 0.0,
        rounds: 1.0,
        divisible: true,
        waits: false,
    }
}

/// The microseconds of each policy, and the class.
fn times(sms: u32, launches: &[ModelledLaunch]) -> ([u64; 5], Class) {
    let found = simulate(&gpu(sms), launches, 1e3).unwrap();
    (
        each_policy(|policy| (found.policies[&policy].time * 1e6).round() as u64),
        found.kernels[0].class,
    )
}

#[test]
fn a_claim_costs_each_wave_of_half_and_srrs() {
    let time = |claim_us, policy| {
        let (gpu, one_wave) = (Gpu { claim_us, ..gpu(4) }, [launch(2, 32, 1e4)]);
        simulate(&gpu, &one_wave, 1e3).unwrap().policies[&policy].time
    };
    let added = each_policy(|policy| ((time(3.0, policy) - time(0.0, policy)) * 1e6).round());
    assert_eq!(added, [0.0, 0.0, 6.0, 3.0, 0.0]);
}

#[test]
fn times_are_those_worked_out_on_paper() {
    // Each copy takes 2 µs after its launch of 5.
    assert_eq!(times(4, &[launch(1, 32, 200.0)]), ([7, 12, 12, 12, 12], Class::Short));
    // Blocks of 100 µs that hardly load their SM overlap, unless they are made to take turns.
    assert_eq!(times(4, &[launch(2, 32, 1e4)]), ([105, 110, 205, 110, 110], Class::Friendly));
    // 16 blocks keep 4 SMs busy for 400 µs, in any order.
    let (heavy, class) = times(4, &[launch(16, 1024, 1e5)]);
    assert_eq!((&heavy[..4], class), (&[405, 805, 805, 810][..], Class::Heavy));
    // Four SMs share 100 bytes a nanosecond.
    assert_eq!(times(4, &[ModelledLaunch { bytes: 2.5e6, ..launch(4, 32, 1.0) }]).0[0], 105);
}

#[test]
fn the_host_runs_ahead_unless_it_waits() {
    let small = launch(1, 32, 1e4);
    assert_eq!(times(4, &[small.clone(), small.clone()]).0[0], 205);
    assert_eq!(times(4, &[small.clone(), ModelledLaunch { waits: true, ..small }]).0[0], 210);
}

#[test]
fn copies_share_an_sm_unless_a_policy_parts_them() {
    let found = simulate(&gpu(4), &[launch(2, 32, 200.0)], 1e3).unwrap().policies;
    assert_eq!(each_policy(|policy| found[&policy].same_sm), [0, 2, 0, 0, 2]);
    assert_eq!(
        (found[&SchedulerPolicy::Half].min_stagger_ns, found[&SchedulerPolicy::Half].common_cause),
        (Some(5e3), 0.0)
    );
    // The upper bit of the SM's number is all that parts the halves.
    let faults = SchedulerFaults { tried: 4, harmful: 2, worst_same_sm: 1.0 };
    assert_eq!(found[&SchedulerPolicy::Half].scheduler_faults, Some(faults));
}

#[test]
fn copies_in_step_are_exposed_to_one_pulse() {
    let eager = Gpu { launch_us: 0.1, ..gpu(4) };
    let found = simulate(&eager, &[launch(2, 32, 1e4)], 1e3).unwrap().policies;
    assert_eq!(each_policy(|policy| found[&policy].common_cause), [1.0, 1.0, 0.0, 1.0, 1.0]);
    assert_eq!(
        [[3.0, -1.0], [2.0, 5.0], [0.0, 4.0]].map(|lags| share_within(lags, 1.0)),
        [0.5, 0.0, 0.25]
    );
}

#[test]
fn reshaping_keeps_the_work_and_fits_half_of_the_device() {
    let (gpu, wide) = (gpu(4), ModelledLaunch { registers: 64, ..launch(100, 1024, 500.0) });
    let reshaped = wide.reshaped(&gpu);
    assert_eq!((gpu.resident(&wide), reshaped.threads, reshaped.blocks), (1, 512, 4));
    assert_eq!(reshaped.instructions * reshaped.blocks as f64, 100.0 * 500.0);
    let refusal =
        simulate(&gpu, &[ModelledLaunch { shared_bytes: 1 << 17, ..wide }], 1e3).unwrap_err();
    assert!(refusal.contains("131072 bytes of shared memory"), "{refusal}");
}

fn any_launch() -> impl Strategy<Value = ModelledLaunch> {
    (1..40u64, 1..1024u64, 8..64u64, 0..60_000u64, 0.0..1e5, any::<bool>()).prop_map(
        |(blocks, threads, registers, shared_bytes, instructions, waits)| ModelledLaunch {
            registers,
            shared_bytes,
            waits,
            ..launch(blocks, threads, instructions)
        },
    )
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Config::with_cases(64) })]

    #[test]
    fn every_schedule_keeps_the_rules(sms in 2..9u32, launches in prop::collection::vec(any_launch(), 1..4)) {
        let gpu = gpu(sms);
        for &policy in SchedulerPolicy::VARIANTS {
            let mut all: Vec<BlockRun> = Vec::new();
            let time = run(&gpu, &launches, policy, None, &mut |block| all.push(block));
            let copies = policy.copies() as u64;
            prop_assert_eq!(all.len() as u64, copies * launches.iter().map(|launch| launch.blocks).sum::<u64>());
            let work: f64 = all.iter().map(|block| launches[block.launch].instructions).sum();
            prop_assert!(time >= work / f64::from(sms) - 1.0);
            for block in &all {
                let beside = all.iter().filter(|other| other.sm == block.sm && (other.start..other.end).contains(&block.start));
                let mut held = [0; 4];
                beside.for_each(|other| held.iter_mut().zip(launches[other.launch].needs()).for_each(|(sum, need)| *sum += need));
                prop_assert!(held.iter().zip(gpu.sm_capacity()).all(|(held, room)| *held <= room));
                let mut earlier = all.iter().filter(|other| other.copy == block.copy && other.launch < block.launch);
                prop_assert!(earlier.all(|other| other.end <= block.start));
                let mut twins = all.iter().filter(|other| (other.launch, other.block) == (block.launch, block.block) && other.copy != block.copy);
                prop_assert!(!matches!(policy, SchedulerPolicy::Half | SchedulerPolicy::Srrs) || twins.all(|other| other.sm != block.sm));
            }
        }
    }
}
