//! The API, as a program uses it.

use warpguard_api::*;

const ONE: LaunchShape = LaunchShape::new(Dim3::new(1, 1, 1), Dim3::new(1, 1, 1));

fn open(device: DeviceKind, policy: Policy) -> (Context, Module) {
    let context = Context::open(Some(device), policy).unwrap();
    let module = context.load(include_str!("kernels.ptx")).unwrap();
    (context, module)
}

fn every_scheme_updates_once(device: DeviceKind) {
    for (&protect, &scheme) in Redundancy::REPLICATED
        .iter()
        .flat_map(|protect| Scheme::ALL.iter().map(move |scheme| (protect, scheme)))
    {
        let (mut context, module) = open(device, Policy::new(Choice::new(protect, scheme)));
        let (kernel, out) =
            (module.kernel("add_bias").unwrap(), context.upload(&[1u32, 2]).unwrap());
        context.launch(&kernel, ONE, &[(&out).into()]).unwrap();
        let bias = context.variable::<u32>(&module, "bias").unwrap();
        context.write(&bias, 0, &[100]).unwrap();
        context.launch(&kernel, ONE, &[Argument::value(out.address())]).unwrap();
        assert_eq!(context.download(&out).unwrap(), [106, 2], "{protect} {scheme}");
        context.free(out).unwrap();
        let summary = context.finish().unwrap();
        assert_eq!((summary.protected_launches, summary.detected), (2, 0));
    }
}

fn disagreement_lets_nothing_out(device: DeviceKind) {
    let mut policy = Policy::new(Choice::new(Redundancy::Dmr, Scheme::Half));
    let (mut context, module) = open(device, policy.clone());
    let out = context.allocate::<u32>(1).unwrap();
    let refused = context.launch(&module.kernel("place").unwrap(), ONE, &[(&out).into()]);
    assert!(matches!(refused, Err(Error::Refused(why)) if why.contains("SM's number")));
    assert_eq!(context.download(&out).unwrap(), [0]);
    drop(context);

    policy.deterministic = Some("place".into());
    let (mut context, module) = open(device, policy);
    let (out, mut values) = (context.allocate::<u32>(1).unwrap(), [u32::MAX]);
    // In the sandbox, the launch itself is voted on.
    let launched = context.launch(&module.kernel("place").unwrap(), ONE, &[(&out).into()]);
    let error = launched.and(context.read(&out, 0, &mut values)).unwrap_err();
    assert!(
        matches!(&error, Error::Detected(why) if why.contains("launch 0 of `place`")),
        "{error}"
    );
    assert_eq!((values, context.synchronize()), ([u32::MAX], Err(error)));
    assert_eq!((context.summary().detected, context.summary().corrected), (1, 0));
}

#[test]
fn on_the_cpu_device() {
    every_scheme_updates_once(DeviceKind::Cpu);
    disagreement_lets_nothing_out(DeviceKind::Cpu);
    the_hosts_memory_is_out_of_reach(DeviceKind::Cpu);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    every_scheme_updates_once(DeviceKind::Cuda);
    disagreement_lets_nothing_out(DeviceKind::Cuda);
    the_hosts_memory_is_out_of_reach(DeviceKind::Cuda);
}

#[test]
fn wrong_calls_are_explained_and_do_nothing() {
    let policy = Policy::new(Choice::new(Redundancy::Tmr, Scheme::Auto));
    let (mut context, module) = open(DeviceKind::Cpu, policy.clone());
    let (kernel, out) = (module.kernel("add_bias").unwrap(), context.upload(&[1u32]).unwrap());
    let foreign = open(DeviceKind::Cpu, policy).0.allocate::<u32>(1).unwrap();
    let empty = LaunchShape::new(Dim3::new(0, 1, 1), ONE.block);
    for (outcome, part) in [
        (context.load(".version 7.0\nnonsense").map(drop), "2"),
        (module.kernel("add").map(drop), "add_bias, place"),
        (context.variable::<u32>(&module, "b").map(drop), "no variable `b`"),
        (context.launch(&kernel, ONE, &[Argument::value(1u32)]), "[8] bytes, and was given [4]"),
        (context.launch(&kernel, ONE, &[(&foreign).into()]), "another context"),
        (context.launch(&kernel, empty, &[(&out).into()]), "a grid of (0, 1, 1)"),
        (context.write(&out, 1, &[7]), "don't fit"),
        (context.write(&out, usize::MAX, &[7]), "don't fit"),
    ] {
        assert!(matches!(&outcome, Err(Error::Invalid(why)) if why.contains(part)), "{outcome:?}");
    }
    assert!(matches!(context.allocate::<u64>(usize::MAX), Err(Error::Device(_))));
    assert_eq!(context.download(&out).unwrap(), [1]);
}

fn the_hosts_memory_is_out_of_reach(device: DeviceKind) {
    let policy = Policy::new(Choice::new(Redundancy::Dmr, Scheme::Auto));
    let ((mut context, module), mut victim) = (open(device, policy), vec![7u32]);
    let pointer = Argument::value(victim.as_mut_ptr() as u64);
    let launched = context.launch(&module.kernel("add_bias").unwrap(), ONE, &[pointer]);
    assert!(launched.and_then(|()| context.finish()).is_err());
    assert_eq!(victim, [7]);
}
