//! Opening and checking a recording.

use crate::frame::{self, Frame};
use crate::op::Ending;
use crate::{Error, Header, Label, Op, Refused};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use warpguard_device::Arena;

/// Where an operation's data lies in the file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub(crate) at: u64,
    pub(crate) len: u64,
}

/// A complete recording that has been checked: each operation refers only to memory, modules and
/// kernels that earlier ones made. The file is memory-mapped, so data is not copied.
pub struct Recording {
    path: PathBuf,
    file: Mmap,
    header: Header,
    ops: Vec<Op<Span>>,
    ending: Ending,
}

impl Recording {
    /// Opens a sealed recording, and checks every frame and operation in it.
    pub fn open(path: &Path) -> Result<Recording, Error> {
        if !frame::has_magic(path).map_err(Error::io(path))? {
            return Err(Error::NotARecording(path.to_owned()));
        }
        let file = std::fs::File::open(path).map_err(Error::io(path))?;
        // SAFETY: the mapping is only read. Recordings are replaced by renaming, never rewritten.
        let file = unsafe { Mmap::map(&file) }.map_err(Error::io(path))?;
        let (header, ops, ending) = Default::default();
        let mut recording = Recording { path: path.to_owned(), file, header, ops, ending };
        recording.load()?;
        Ok(recording)
    }

    fn load(&mut self) -> Result<(), Error> {
        let cut = || Error::Cut { path: self.path.clone(), at: self.file.len() as u64 };
        let version = self.file.get(frame::MAGIC.len()..).and_then(|rest| rest.first_chunk());
        let found = u32::from_le_bytes(*version.ok_or_else(cut)?);
        if found > frame::VERSION {
            return Err(Error::TooNew { path: self.path.clone(), found });
        }
        let mut checker = Checker::default();
        let mut at = frame::PREAMBLE;
        loop {
            let damaged = |problem: String| Error::Damaged {
                path: self.path.clone(),
                at: at as u64,
                problem,
            };
            let (kind, payload) = match frame::read(&self.file[at..]) {
                Frame::Whole { kind, payload } => (kind, payload),
                Frame::Cut => return Err(cut()),
                Frame::Damaged => return Err(damaged("wrong checksum".into())),
            };
            let json = |error: serde_json::Error| damaged(error.to_string());
            match kind {
                frame::HEADER | frame::OP | frame::END if payload.len() > frame::MAX_JSON => {
                    return Err(damaged(format!("over {} MiB of JSON", frame::MAX_JSON >> 20)));
                }
                frame::HEADER => self.header = serde_json::from_slice(payload).map_err(json)?,
                frame::DATA => {}
                frame::OP => {
                    let op: Op<Span> = serde_json::from_slice(payload).map_err(json)?;
                    let whole =
                        op.try_map(|span| slice(&self.file[..at], *span).ok_or("missing data"));
                    whole
                        .and_then(|op| checker.check(&op))
                        .map_err(|problem| damaged(problem.into()))?;
                    self.ops.push(op);
                }
                frame::END if payload.is_empty() => return Ok(()),
                frame::END => {
                    self.ending = serde_json::from_slice(payload).map_err(json)?;
                    return Ok(());
                }
                _ => return Err(damaged("unknown frame".into())),
            }
            at += frame::HEAD + payload.len();
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The launches that CUDA refused, by kernel.
    pub fn refused(&self) -> &[Refused] {
        &self.ending.refused
    }

    /// The operations in order, with their data.
    pub fn ops(&self) -> impl Iterator<Item = Op<&[u8]>> {
        self.ops.iter().map(|op| {
            let data = |span: &Span| {
                Ok::<_, Infallible>(slice(&self.file, *span).expect("checked on opening"))
            };
            let Ok(op) = op.try_map(data);
            op
        })
    }

    /// A hash of the whole file.
    pub fn checksum(&self) -> u64 {
        twox_hash::XxHash3_64::oneshot(&self.file)
    }
}

fn slice(file: &[u8], span: Span) -> Option<&[u8]> {
    file.get(usize::try_from(span.at).ok()?..)?.get(..usize::try_from(span.len).ok()?)
}

/// Tracks what the operations so far have made, to check that the next one is possible.
#[derive(Default)]
struct Checker {
    arena: Arena,
    modules: u32,
    kernels: u32,
    native_modules: u32,
}

impl Checker {
    fn check(&mut self, op: &Op<&[u8]>) -> Result<(), &'static str> {
        match *op {
            Op::Module { id, .. } if id == self.modules => self.modules += 1,
            Op::Kernel { id, module, .. } if id == self.kernels && module < self.modules => {
                self.kernels += 1
            }
            Op::NativeModule { id, .. } if id == self.native_modules => self.native_modules += 1,
            Op::Module { .. } | Op::Kernel { .. } | Op::NativeModule { .. } => {
                return Err("a module or kernel is out of order");
            }
            Op::Alloc { address, size } => {
                self.arena.claim(address, size).ok_or("allocations overlap")?
            }
            Op::Free { address } => {
                _ = self.arena.release(address).ok_or("a free of no allocation")?
            }
            Op::Expose { address } if self.arena.containing(address).is_none() => {
                return Err("kernels are given memory that isn't allocated");
            }
            Op::Read { len, data: Some(data), .. } if data.len() as u64 != len => {
                return Err("a read has the wrong length");
            }
            Op::Read { address, len, .. } | Op::Copy { from: address, len, .. } => {
                self.inside(address, len)?
            }
            Op::Label(Label::Buffer(ref buffer) | Label::Output(ref buffer)) => {
                self.inside(buffer.address, buffer.range().end - buffer.address)?
            }
            Op::Launch(ref launch) if launch.kernel >= self.kernels => {
                return Err("an unknown kernel");
            }
            Op::Launch(ref launch) => {
                launch.shape.validate().map_err(|_| "an impossible launch")?
            }
            Op::NativeCall(ref call) => {
                let is_possible =
                    call.module < self.native_modules && call.shape.validate().is_ok();
                is_possible.then_some(()).ok_or("an impossible launch")?
            }
            Op::Opaque(crate::Opaque { repeat: Some(ref repeat), .. }) => {
                let is_possible = repeat.module < self.modules && repeat.shape.validate().is_ok();
                is_possible.then_some(()).ok_or("an impossible launch")?
            }
            _ => {}
        }
        op.written().map_or(Ok(()), |(address, len)| self.inside(address, len))
    }

    /// Fails unless the range lies within the addresses that the program has used so far.
    fn inside(&self, address: u64, len: u64) -> Result<(), &'static str> {
        let extent = self.arena.extent();
        let fits = address >= extent.start && address.saturating_add(len) <= extent.end;
        fits.then_some(()).ok_or("an access outside the program's memory")
    }
}
