//! Checks that `half` and `srrs` place blocks as they promise, and that every SM computes right.
//!
//! A fault in the scheduler harms nothing by itself, so it would stay hidden until a second fault
//! met both copies of a block.
//!
//! The test runs a small kernel whose results are known, with a block for each SM, and audits where
//! its copies ran.

use super::audit;
use super::runner::Runner;
use super::schemes::{Planner, ReplicaBuilds};
use crate::context::Context;
use crate::kernel::Kernel;
use crate::{BatchRole, Choice, Error, Redundancy, Result, Scheme};
use warpguard_device::layout::{FIRST_ALLOCATION, ORIGIN, PAGE, PRINTED, mirror};
use warpguard_device::{Dim3, LaunchShape};
use warpguard_runtime::{Launch, Ptx};

const THREADS: usize = 128;
const ROUNDS: u32 = 16;
/// Where the test's kernel writes. It borrows the buffer for `printf`, which is free between the
/// program's launches.
const RESULTS: u64 = PRINTED.start + PAGE;

/// What the threads of any block of `self_test.ptx` store.
fn answers() -> Vec<u8> {
    let mut words: [u32; THREADS] = std::array::from_fn(|thread| thread as u32);
    for left in (1..=ROUNDS).rev() {
        let mixed = words.map(|word| {
            let word = word.wrapping_mul(0x9E37_79B1).wrapping_add(left);
            word ^ (word as f32)
                .mul_add(f32::from_bits(0x3FB5_04F3), f32::from_bits(0x4B00_0001))
                .to_bits()
        });
        let wide = mixed.map(|word| {
            let [factor, term] = [0x3FF6_A09E_667F_3BCD, 0x3FF0_0000_0000_0001].map(f64::from_bits);
            let bits = f64::from(word).mul_add(factor, term).to_bits();
            (bits as u32).wrapping_add((bits >> 32) as u32)
        });
        let stored: [u32; THREADS] =
            std::array::from_fn(|thread| mixed[thread].wrapping_add(wide[thread ^ 1]));
        words = std::array::from_fn(|thread| stored[thread] >> 15 ^ stored[thread ^ (THREADS - 1)]);
    }
    words.map(u32::to_le_bytes).concat()
}

/// Fails as [`Error::Detected`] if the device is broken. The `avoided` SMs are left out.
pub fn run(
    context: &mut Context,
    replicas: &mut ReplicaBuilds,
    runner: &mut Runner,
    avoided: &[u32],
) -> Result<()> {
    for scheme in [Scheme::Srrs, Scheme::Half] {
        if let Some(problem) = try_scheme(context, replicas, runner, avoided, scheme)? {
            return Err(Error::Detected(format!(
                "the self-test failed under `{scheme}`: {problem}; use another GPU"
            )));
        }
    }
    context.report.summary.self_tests += 1;
    Ok(())
}

/// Returns what is wrong, if anything is.
fn try_scheme(
    context: &mut Context,
    replicas: &mut ReplicaBuilds,
    runner: &mut Runner,
    avoided: &[u32],
    scheme: Scheme,
) -> Result<Option<String>> {
    let text = warpguard_ptx::parse(include_str!("self_test.ptx")).expect("the tests parse it");
    let prepared = &warpguard_passes::prepare(&text, "self_test", &Default::default())
        .expect("the tests prepare it");
    let trusted: Vec<u32> =
        (0..context.device.info().sm_count).filter(|sm| !avoided.contains(sm)).collect();
    let shape =
        LaunchShape::new(Dim3::new(trusted.len() as u32, 1, 1), Dim3::new(THREADS as u32, 1, 1));
    let planner = Planner {
        device: context.device,
        builds: context.builds,
        replicas,
        policy: context.policy,
        kernel: &Kernel::new(prepared, context.policy),
        launch: Launch::new(Ptx::new(u32::MAX, prepared), shape, &const { RESULTS.to_le_bytes() }),
        choice: Choice::new(Redundancy::Dmr, scheme),
        outputs: None,
        avoided: avoided.to_vec(),
        rotation: 0,
    };
    let (launch, _) = planner.plan(None)?;
    context.mirrors.map(context.device, &(ORIGIN..FIRST_ALLOCATION))?;
    runner.make_ready(context, &launch, u64::MAX, false)?;
    runner.run_rounds(
        context,
        &launch,
        BatchRole::Replicas { launch: u64::MAX, is_retry: true },
        true,
    )?;
    runner.placement.require_all_claimed(context)?;
    let (starts, right) = (audit::starts(context, &launch)?, answers());
    let copies: Vec<_> = starts.chunks(trusted.len()).collect();
    let mut wrong = Vec::new();
    for (copy, starts) in (0..).zip(&copies) {
        let (start, len) = (RESULTS + mirror(copy), (right.len() * trusted.len()) as u64);
        let results = context.read(&(start..start + len))?;
        context.fill(start, len, 0)?;
        let blocks = results.chunks(right.len()).zip(*starts);
        wrong.extend(blocks.filter(|(found, _)| **found != right).map(|(_, start)| *start));
    }
    let (found, missing) = audit::compare(&copies);
    let [first, second] = [0, 1].map(|copy| audit::sms(copies[copy]));
    let list = |sms: &mut dyn Iterator<Item = &u32>| {
        sms.map(|sm| format!("SM {sm}")).reduce(|all, next| all + ", " + &next)
    };
    let placing = match scheme {
        Scheme::Half => {
            list(&mut first.intersection(&second)).map(|sms| format!("both copies ran on {sms}"))
        }
        _ => list(&mut trusted.iter().filter(|sm| !first.contains(sm)))
            .map(|sms| format!("no block ran on {sms}")),
    };
    let strays = list(&mut first.union(&second).filter(|sm| !trusted.contains(sm)))
        .map(|sms| format!("blocks ran on {sms}, which they should avoid"));
    let computing = list(&mut audit::sms(&wrong).iter())
        .map(|sms| format!("a known answer came out wrong on {sms}"));
    Ok(computing.or(audit::breach(&found, missing, context.policy)).or(placing).or(strays))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::context::Host;
    use crate::memory::Mirrors;
    use crate::{Batch, Launcher, PlainLauncher, Policy};
    use warpguard_cpu::CpuDevice;
    use warpguard_device::layout::{AUDIT, GRANULE};
    use warpguard_device::{Backing, Device};

    /// Overwrites a word after each launch.
    struct Corrupting(PlainLauncher, Option<(u64, u64)>);

    impl Launcher for Corrupting {
        fn compile(&mut self, device: &dyn Device, batch: &Batch) -> warpguard_device::Result<()> {
            self.0.compile(device, batch)
        }

        fn run(&mut self, device: &dyn Device, batch: &Batch) -> warpguard_device::Result<()> {
            self.0.run(device, batch)?;
            self.1.map_or(Ok(()), |(address, word)| device.write(address, &word.to_le_bytes()))
        }
    }

    fn verdict(corruption: Option<(u64, u64)>, suspects: &[u32]) -> String {
        let device = CpuDevice::with_mirrors(1).unwrap();
        device.map(ORIGIN..ORIGIN + GRANULE, Backing::Device).unwrap();
        let policy = Policy::new(Choice::new(Redundancy::Dmr, Scheme::Auto));
        let open_cpu = Box::new(|| unreachable!());
        let context = &mut Context {
            device: &device,
            launcher: &mut Corrupting(PlainLauncher::default(), corruption),
            policy: &policy,
            program: &mut Default::default(),
            mirrors: &mut Mirrors::new(1..policy.mirrors()),
            builds: &mut Default::default(),
            host: &mut Host { open_cpu, timer: Box::new(|_| {}), expects_outside_writes: false },
            report: &mut Default::default(),
        };
        run(context, &mut Default::default(), &mut Runner::default(), suspects)
            .map_or_else(|error| error.to_string(), |()| "passed".into())
    }

    #[test]
    fn it_names_what_is_broken() {
        assert_eq!(verdict(None, &[]), "passed");
        let sm_of_block_7 = AUDIT.start + 16 * 7 + 8;
        for (corruption, expected) in [
            ((RESULTS + 4 * THREADS as u64 * 7 + 40, 0), "wrong on SM 7;"),
            ((sm_of_block_7, 1 + 7 + 66), "1 pairs of copies ran on the same SM"),
            ((sm_of_block_7, 1 + 8), "no block ran on SM 7;"),
            ((sm_of_block_7, 0), "lack a start"),
        ] {
            let found = verdict(Some(corruption), &[]);
            assert!(found.contains(expected), "{found}");
        }
    }

    #[test]
    fn both_schemes_keep_off_suspects() {
        for suspects in [&[0][..], &[131], &[66, 3, 65], &[9, 8, 130, 0]] {
            assert_eq!(verdict(None, suspects), "passed");
        }
        // Block 7 runs on SM 8, once SM 3 is left out.
        let strayed = verdict(Some((AUDIT.start + 16 * (131 + 7) + 8, 1 + 3)), &[3]);
        assert!(strayed.contains("blocks ran on SM 3, which they should avoid"), "{strayed}");
    }

    #[test]
    fn ptxas_takes_the_kernel() {
        warpguard_testkit::assemble(include_str!("self_test.ptx"), "sm_75").unwrap();
    }
}
