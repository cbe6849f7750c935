//! Fuzzes the PTX parser, every pass and the CPU device's compiler. The first byte of an input
//! chooses the passes.

use warpguard_cpu::CpuDevice;
use warpguard_device::Device;
use warpguard_fault::{Group, SiteSelection};
use warpguard_protect::{Choice, Redundancy, Scheme};
use warpguard_ptx::parse;
use warpguard_workflow::Pass;

const PASSES: [Pass; 6] =
    [Pass::Place, Pass::Slice, Pass::Sandbox, Pass::Inject, Pass::AccessTrace, Pass::BlockJobs];

pub fn seeds() -> Vec<Vec<u8>> {
    let written = [
        "crates/compiler/ptx/tests/sources/by_hand.ptx",
        "crates/cli/tests/kernels/known.ptx",
        "crates/cli/tests/kernels/tensor.ptx",
        "crates/replay/workload/tests/v1/kernels.ptx",
    ];
    let compiled = ["tests/programs/calls.cu", "tests/programs/printing.cu", "examples/wavelet.cu"];
    let compiled = compiled.map(|source| warpguard_testkit::ptx(source, &[]).into_bytes());
    let texts = written.map(crate::sample).into_iter().chain(compiled);
    texts.flat_map(|text| [3, 5, 9].map(|choice| [&[choice][..], &text].concat())).collect()
}

pub fn check(input: &[u8]) -> bool {
    let Some((&choice, text)) = input.split_first() else { return false };
    let Ok(module) = parse(&String::from_utf8_lossy(text)) else { return false };
    let printed = module.to_string();
    assert_eq!(parse(&printed).expect("what is printed parses").to_string(), printed);

    let (pass, rest) = (usize::from(choice) % PASSES.len(), usize::from(choice) / PASSES.len());
    let scheme = Scheme::ALL[rest / 2 % Scheme::ALL.len()];
    let protection = (rest % 2 == 1).then(|| Choice::new(Redundancy::Dmr, scheme));
    let sites = SiteSelection::of(Group::ALL[rest / 2 % Group::ALL.len()]);
    let rewrite =
        |path: &_| warpguard_workflow::ptx(path, &[PASSES[pass]], None, sites, protection);
    if let Ok(rewritten) = crate::with_file(text, rewrite) {
        let module = parse(&rewritten).expect("what a pass writes parses");
        let device = CpuDevice::new(1).expect("the CPU device opens");
        module.kernels().for_each(|kernel| _ = device.compile(&module, &kernel.name));
    }
    true
}
