//! Keeps the kernels of a safe [`Context`](crate::Context) out of the host's memory.
//!
//! A kernel and its arguments are data to Rust, and a GPU can reach the host's pinned memory, or
//! all of it. Only the sandbox checks each address, and it covers only launches that have replicas.

use crate::{Error, Kernels, Policy, Redundancy, Result};

/// Turns the sandbox on, or fails if some launch would run outside it.
pub fn confine(policy: &mut Policy) -> Result<()> {
    let leaves_kernels_out = match &policy.kernels {
        Kernels::Matching { pattern, .. } => pattern.is_some(),
        Kernels::Plan(entries) => entries.iter().any(|entry| entry.choice.is_none()),
    };
    let is_replicated = |protect| Redundancy::REPLICATED.contains(&protect);
    let problem = if leaves_kernels_out || policy.allow_uncovered.is_some() {
        "lets some kernels run unprotected"
    } else if policy.launches.is_some() || policy.sample.is_some() {
        "lets some launches run unprotected"
    } else if !policy.choices().iter().all(|choice| is_replicated(choice.protect)) {
        "has kernels without replicas"
    } else {
        if !policy.guard {
            // The caller has asked for no limit on how long a kernel runs.
            (policy.guard, policy.max_steps) = (true, u64::MAX);
        }
        return Ok(());
    };
    Err(Error::Refused(format!(
        "the policy {problem}, and on a GPU those could write the host's memory; protect every \
         launch with dmr or tmr, or use `Context::open_unchecked`"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Argument, Choice, Context, DeviceKind, Dim3, LaunchShape, Scheme};

    fn tmr() -> Policy {
        Policy::new(Choice::new(Redundancy::Tmr, Scheme::Auto))
    }

    /// Without the sandbox, the CPU device would report a fault of its own: `Error::Device`.
    #[test]
    fn the_sandbox_stops_a_store_to_the_host() {
        let (mut policy, mut victim) = (tmr(), [7u32]);
        confine(&mut policy).unwrap();
        let mut context = Context::open(Some(DeviceKind::Cpu), policy).unwrap();
        let module = context.load(include_str!("../tests/kernels.ptx")).unwrap();
        let one = LaunchShape::new(Dim3::new(1, 1, 1), Dim3::new(1, 1, 1));
        let pointer = Argument::value(victim.as_mut_ptr() as u64);
        let launched = context.launch(&module.kernel("add_bias").unwrap(), one, &[pointer]);
        let error = launched.and_then(|()| context.finish()).unwrap_err();
        assert!(matches!(&error, Error::Detected(why) if why.contains("address")), "{error}");
        assert_eq!(victim, [7]);
    }

    #[test]
    fn a_policy_with_launches_outside_the_sandbox_is_refused() {
        let edits: [fn(&mut Policy); 4] = [
            |policy| policy.launches = Some(0..1),
            |policy| policy.allow_uncovered = Some("k".into()),
            |policy| *policy = Policy::new(Choice::range(None)),
            |policy| {
                policy.kernels =
                    Kernels::Matching { pattern: Some("k".into()), choice: policy.choices()[0] }
            },
        ];
        for edit in edits {
            let mut policy = tmr();
            edit(&mut policy);
            assert!(
                matches!(confine(&mut policy), Err(Error::Refused(why)) if why.contains("open_unchecked"))
            );
        }
    }
}
