//! Fuzzes the readers of what a program loads as a module: fat binaries and cubins.

use warpguard_runtime::image::{Image, Target, elf, fatbin};
use warpguard_testkit::program;

pub fn seeds() -> Vec<Vec<u8>> {
    let forms: [&[&str]; 4] = [
        &["-fatbin", "--compress-mode=none"],
        &["-fatbin", "--compress-mode=speed"],
        &["-fatbin", "--compress-mode=size"],
        &["-cubin", "-lineinfo"],
    ];
    let build = |flags| std::fs::read(program("tests/programs/scale.cu", flags));
    forms.map(|flags| build(flags).expect("it was just built")).into()
}

pub fn check(input: &[u8]) -> bool {
    elf::sections(input).inspect(|sections| _ = elf::functions(sections));
    for entry in fatbin::all_in(input).into_iter().filter_map(fatbin::entries).flatten() {
        entry.unpack().inspect(|image| _ = elf::sections(image));
    }
    Image::new(input, Target { architecture: 90, driver: Some(13000) }).ptx().is_ok()
}
