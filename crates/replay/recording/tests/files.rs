//! Recordings as files: what is written is read back, and a bad file gives an error that says why.

use std::fs;
use std::path::{Path, PathBuf};
use tempfile::TempDir;
use warpguard_device::layout::{FIRST_ALLOCATION, PROGRAM_END};
use warpguard_device::{Alias, DeviceKind, Dim3, ElementType, LaunchShape};
use warpguard_recording::{
    Error, Header, NativeCall, Op, Opaque, RecordedLaunch, Recording, Refused, Repeat, VERSION,
    Writer, seal_with,
};

const BUFFER: u64 = FIRST_ALLOCATION;
/// The offset of the version, which follows the magic number.
const VERSION_OFFSET: usize = 8;

fn shape(threads: u32) -> LaunchShape {
    LaunchShape::new(Dim3::new(2, 3, 1), Dim3::new(threads, 1, 1))
}

fn module(id: u32) -> Op<&'static [u8]> {
    Op::Module { id, ptx: b".version 8.0", variables: [("table".into(), BUFFER)].into() }
}

fn kernel(id: u32, module: u32, aliases: Vec<Alias>) -> Op<&'static [u8]> {
    Op::Kernel { id, module, name: "scale".into(), aliases }
}

fn launch(kernel: u32, threads: u32) -> Op<&'static [u8]> {
    Op::Launch(RecordedLaunch { kernel, shape: shape(threads), params: &[1, 2, 3, 4], nanos: 7 })
}

fn opaque(repeat: Option<Repeat>) -> Op<&'static [u8]> {
    let (name, reason) = ("library".into(), "it has no PTX".into());
    let digest = repeat.is_none().then_some(u64::MAX);
    Op::Opaque(Opaque { name, reason, nanos: 9, digest, repeat: repeat.map(Box::new) })
}

fn repeat(module: u32) -> Repeat {
    Repeat { module, shape: shape(128), cluster: Some([2, 1, 1]), params: vec![5, 6] }
}

/// A possible run that has every kind of operation, with and without its optional fields.
fn every_op() -> Vec<Op<&'static [u8]>> {
    vec![
        Op::Alloc { address: BUFFER, size: 256 },
        module(0),
        kernel(0, 0, Vec::new()),
        kernel(1, 0, vec![Alias { host: 0x7f00_0000_0000, len: 64, copy: BUFFER }]),
        Op::Expose { address: BUFFER },
        Op::Write { address: BUFFER, data: b"\0\xff\r\n" },
        Op::Write { address: BUFFER, data: b"" },
        Op::Fill { address: BUFFER + 16, len: 16, pattern: 0xdead_beef },
        Op::Copy { to: BUFFER + 32, from: BUFFER, len: 8 },
        Op::StackLimit { bytes: 4096 },
        launch(1, 32),
        opaque(None),
        opaque(Some(repeat(0))),
        Op::NativeModule { id: 0, code: b"\x7fELF", architecture: 90, sms: 132 },
        Op::NativeCall(NativeCall {
            module: 0,
            shape: shape(32),
            cluster: None,
            params: &[5, 6],
            variables: [("total".into(), &b"1234"[..])].into(),
        }),
        Op::Effect { address: BUFFER + 64, data: b"effect" },
        Op::Read { address: BUFFER, len: 4, data: Some(b"read"), dtype: None, name: None },
        Op::Read {
            address: BUFFER,
            len: 8,
            data: None,
            dtype: Some(ElementType::F32),
            name: Some("sums".into()),
        },
        Op::Free { address: BUFFER },
    ]
}

/// A recording's path in a temporary folder.
struct TestFile {
    path: PathBuf,
    _folder: TempDir,
}

impl TestFile {
    fn unsealed(header: &Header, ops: &[Op<&[u8]>]) -> (TestFile, Writer) {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("test.wgr");
        let mut writer = Writer::create(&path, header).unwrap();
        ops.iter().for_each(|op| writer.append(op).unwrap());
        (TestFile { path, _folder: folder }, writer)
    }

    fn sealed(ops: &[Op<&[u8]>]) -> TestFile {
        let (file, writer) = TestFile::unsealed(&Header::default(), ops);
        writer.finish().unwrap();
        file
    }

    fn bytes(&self) -> Vec<u8> {
        fs::read(&self.path).unwrap()
    }

    /// The error from opening the file, whose message must name the file.
    #[track_caller]
    fn error(&self) -> Error {
        let Err(error) = Recording::open(&self.path) else { panic!("the file was accepted") };
        assert!(error.to_string().contains("test.wgr"), "{error}");
        error
    }

    #[track_caller]
    fn error_with_contents(&self, bytes: &[u8]) -> Error {
        fs::write(&self.path, bytes).unwrap();
        self.error()
    }
}

#[test]
fn every_operation_is_read_as_it_was_written() {
    let header =
        Header { command: vec!["./app".into(), "größe 2".into()], device: Some(DeviceKind::Cpu) };
    let (file, writer) = TestFile::unsealed(&header, &every_op());
    writer.finish().unwrap();

    let recording = Recording::open(&file.path).unwrap();
    assert_eq!(*recording.header(), header);
    assert_eq!(Vec::from_iter(recording.ops()), every_op());
    assert!(recording.refused().is_empty());
}

#[test]
fn refused_launches_are_stored_with_the_seal() {
    let (file, _) = TestFile::unsealed(&Header::default(), &[]);
    let refused = vec![Refused { name: "scale".into(), launches: 3 }];
    seal_with(&file.path, refused.clone()).unwrap();
    assert_eq!(Recording::open(&file.path).unwrap().refused(), refused);
}

#[test]
fn equal_data_is_stored_once() {
    let data = vec![7; 100_000];
    let write = Op::Write { address: BUFFER, data: &data[..] };
    let ops = [Op::Alloc { address: BUFFER, size: 100_000 }, write.clone(), write];
    let file = TestFile::sealed(&ops);
    assert!(file.bytes().len() < 101_000);
    assert!(Recording::open(&file.path).unwrap().ops().eq(ops));
}

#[test]
fn a_writer_does_not_replace_a_file() {
    let file = TestFile::sealed(&every_op());
    let before = file.bytes();
    assert!(matches!(Writer::create(&file.path, &Header::default()), Err(Error::Io { .. })));
    assert_eq!(file.bytes(), before);
}

#[test]
fn a_file_that_is_unsealed_or_truncated_anywhere_is_reported_as_cut_short() {
    let (file, writer) = TestFile::unsealed(&Header::default(), &every_op());
    assert!(file.error().to_string().contains("is cut short"));
    writer.finish().unwrap();

    let bytes = file.bytes();
    for len in 1..bytes.len() {
        let error = file.error_with_contents(&bytes[..len]);
        assert!(matches!(error, Error::Cut { at, .. } if at == len as u64), "{len}: {error}");
    }
}

#[test]
fn a_flipped_bit_in_any_frame_is_found() {
    let file = TestFile::sealed(&every_op());
    let good = file.bytes();
    for offset in VERSION_OFFSET + 4..good.len() {
        let mut bytes = good.clone();
        bytes[offset] ^= 1 << (offset % 8);
        match file.error_with_contents(&bytes) {
            Error::Damaged { at, problem, .. } => {
                assert!(at <= offset as u64 && problem == "wrong checksum", "{offset}: {problem}")
            }
            // A damaged length can make a frame reach beyond the end of the file.
            Error::Cut { .. } => {}
            other => panic!("{offset}: {other}"),
        }
    }
}

#[test]
fn other_files_and_later_versions_are_refused_with_a_remedy() {
    let file = TestFile::sealed(&[]);
    let mut newer = file.bytes();
    newer[VERSION_OFFSET..][..4].copy_from_slice(&(VERSION + 1).to_le_bytes());
    for (bytes, remedy) in [
        (&newer[..], "upgrade warpguard"),
        (b"", "warpguard record"),
        (b"ptx = 'kernels.ptx'\n", "warpguard record"),
    ] {
        let message = file.error_with_contents(bytes).to_string();
        assert!(message.contains(remedy), "{message}");
    }
    fs::remove_file(&file.path).unwrap();
    assert!(matches!(file.error(), Error::Io { .. }));
}

#[test]
fn an_operation_that_no_run_could_make_is_refused() {
    let start = [Op::Alloc { address: BUFFER, size: 256 }, module(0), kernel(0, 0, Vec::new())];
    let unallocated = BUFFER + 4096;
    for (op, expected) in [
        (module(2), "out of order"),
        (kernel(0, 0, Vec::new()), "out of order"),
        (kernel(1, 1, Vec::new()), "out of order"),
        (Op::Alloc { address: BUFFER, size: 1 }, "allocations overlap"),
        (Op::Free { address: unallocated }, "a free of no allocation"),
        (Op::Expose { address: unallocated }, "isn't allocated"),
        (Op::Write { address: PROGRAM_END, data: b"x" }, "outside the program's memory"),
        (Op::Fill { address: BUFFER, len: u64::MAX, pattern: 0 }, "outside the program's memory"),
        (Op::Copy { to: BUFFER, from: 0, len: 1 }, "outside the program's memory"),
        (
            Op::Read { address: BUFFER, len: 2, data: Some(b"x"), dtype: None, name: None },
            "wrong length",
        ),
        (launch(1, 32), "an unknown kernel"),
        (launch(0, 2048), "an impossible launch"),
        (opaque(Some(repeat(1))), "an impossible launch"),
    ] {
        let message =
            TestFile::sealed(&[&start[..], std::slice::from_ref(&op)].concat()).error().to_string();
        assert!(message.contains("is damaged") && message.contains(expected), "{op:?}: {message}");
    }
}

#[test]
fn the_samples_of_version_1_open_and_survive_rewriting() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/samples/v1");
    for name in [
        "campaign/recording.wgr",
        "hardened/after-1/recording.wgr",
        "hardened/before/recording.wgr",
        "recordings/calls.wgr",
        "recordings/host_memory.wgr",
        "recordings/warpgroup.wgr",
        "variables.wgr",
    ] {
        let sample = Recording::open(&samples.join(name)).unwrap_or_else(|error| panic!("{error}"));
        let ops = Vec::from_iter(sample.ops());
        assert!(ops.iter().any(Op::is_launch), "{name}");
        let copy = TestFile::sealed(&ops);
        assert!(Recording::open(&copy.path).unwrap().ops().eq(ops), "{name}");
    }
}
