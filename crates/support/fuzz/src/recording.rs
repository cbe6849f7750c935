//! Recordings, opened and then replayed on the CPU device. An input is either a file as it is, or
//! a line for each operation, a zero, and the data. docs/formats.md has the layout.

use twox_hash::XxHash3_64;
use warpguard_campaign::Campaign;
use warpguard_cpu::CpuDevice;
use warpguard_recording::Recording;
use warpguard_replay::Script;

/// A larger replay takes long, and that is no bug.
const MOST_BYTES: u64 = 16 << 20;
const MOST_THREADS: u64 = 4096;

const PREAMBLE: &[u8] = b"WGREC\0\r\n\x01\0\0\0";
const HEAD: usize = 17;

/// The data is the sample's own file from its first payload on, so that its offsets hold.
fn as_input(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut lines) = (&file[PREAMBLE.len()..], Vec::new());
    while let Some((head, body)) = rest.split_first_chunk::<HEAD>() {
        let len = u64::from_le_bytes(*head[1..].first_chunk().expect("it has 16 bytes"));
        let payload;
        (payload, rest) = body.split_at(len as usize);
        lines.extend((head[0] == b'O').then_some(payload));
    }
    [&lines.join(&b'\n')[..], &file[PREAMBLE.len() + HEAD..]].join(&0)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let names = ["variables.wgr", "campaign/recording.wgr", "hardened/before/recording.wgr"];
    let files = names.map(|own| crate::sample(&format!("tests/samples/v1/{own}")));
    files.iter().flat_map(|own| [as_input(own), own.clone()]).collect()
}

fn as_file(input: &[u8]) -> Vec<u8> {
    let mut parts = input.splitn(2, |byte| *byte == 0);
    let [lines, data] = [(); 2].map(|()| parts.next().unwrap_or_default());
    let ops = lines.split(|byte| *byte == b'\n').filter(|own| !own.is_empty());
    let frames =
        [(b'D', data)].into_iter().chain(ops.map(|own| (b'O', own))).chain([(b'E', &[][..])]);
    frames.fold(PREAMBLE.to_vec(), |mut file, (kind, payload)| {
        let words = [payload.len() as u64, XxHash3_64::oneshot_with_seed(kind.into(), payload)];
        file.extend([&[kind], words.map(u64::to_le_bytes).as_flattened(), payload].concat());
        file
    })
}

pub fn check(input: &[u8]) -> bool {
    let file = if input.starts_with(&PREAMBLE[..5]) { input.to_vec() } else { as_file(input) };
    let Ok(recording) = crate::with_file(&file, Recording::open) else { return false };
    let Ok(script) = Script::new(&recording) else { return false };
    let mut shapes = script.launches.iter().filter_map(|own| Some(own.call()?.shape));
    let is_small =
        shapes.all(|own| own.grid.count().saturating_mul(own.block.count()) <= MOST_THREADS);
    let device = || Box::new(CpuDevice::new(1).expect("the CPU device opens"));
    is_small && script.memory() <= MOST_BYTES && Campaign::vet(&script, device(), 10_000).is_ok()
}
