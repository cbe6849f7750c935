//! Fuzzes opening a recording and replaying it on the CPU device. An input is either a file as it
//! is, or a line for each operation, a zero, and the data. docs/formats.md has the layout.

use twox_hash::XxHash3_64;
use warpguard_campaign::Campaign;
use warpguard_cpu::CpuDevice;
use warpguard_recording::Recording;
use warpguard_replay::Script;

/// A larger replay takes long, and that is no bug.
const MAX_BYTES: u64 = 16 << 20;
const MAX_THREADS: u64 = 4096;

const PREAMBLE: &[u8] = b"WGREC\0\r\n\x01\0\0\0";
const FRAME_HEADER_LEN: usize = 17;

/// Converts a recording to the form with a line for each operation. The data is the file itself
/// from its first payload on, so that the operations' offsets stay right.
fn as_input(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut lines) = (&file[PREAMBLE.len()..], Vec::new());
    while let Some((head, body)) = rest.split_first_chunk::<FRAME_HEADER_LEN>() {
        let len = u64::from_le_bytes(*head[1..].first_chunk().expect("it has 16 bytes"));
        let payload;
        (payload, rest) = body.split_at(len as usize);
        lines.extend((head[0] == b'O').then_some(payload));
    }
    [&lines.join(&b'\n')[..], &file[PREAMBLE.len() + FRAME_HEADER_LEN..]].join(&0)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let names = ["variables.wgr", "campaign/recording.wgr", "hardened/before/recording.wgr"];
    let files = names.map(|name| crate::sample(&format!("tests/samples/v1/{name}")));
    files.iter().flat_map(|file| [as_input(file), file.clone()]).collect()
}

/// Builds a recording with correct checksums from the form with a line for each operation.
fn as_file(input: &[u8]) -> Vec<u8> {
    let mut parts = input.splitn(2, |byte| *byte == 0);
    let [lines, data] = [(); 2].map(|()| parts.next().unwrap_or_default());
    let ops = lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let frames =
        [(b'D', data)].into_iter().chain(ops.map(|op| (b'O', op))).chain([(b'E', &[][..])]);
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
    let mut shapes = script.launches.iter().filter_map(|launch| Some(launch.call()?.shape));
    let is_small =
        shapes.all(|shape| shape.grid.count().saturating_mul(shape.block.count()) <= MAX_THREADS);
    let device = || Box::new(CpuDevice::new(1).expect("the CPU device opens"));
    is_small
        && script.memory() <= MAX_BYTES
        && Campaign::check_in_sandbox(&script, device(), 10_000).is_ok()
}
