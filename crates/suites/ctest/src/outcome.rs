//! How a case ended and what it printed, on a device or in the native build.

/// Of a case that met the limit on steps or on output, only this much output is kept.
pub(crate) const EXCERPT: usize = 256;

/// What one case may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// In WebAssembly instructions.
    pub steps: u64,
    /// The rest are in bytes.
    pub heap: u32,
    pub stack: u32,
    pub output: u32,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { steps: 200_000_000, heap: 64 << 20, stack: 8 << 20, output: 4 << 20 }
    }
}

impl Limits {
    pub(crate) fn too_much_output(&self) -> Ending {
        Ending::Crashed(format!("it wrote more than {} bytes; raise --max-output", self.output))
    }
}

/// How a case ended: with an exit code, or with the reason why it was stopped.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Ending {
    Exited(u8),
    Crashed(String),
    TimedOut(String),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub ending: Ending,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    /// The values of a configuration's results, encoded as `watch.c` writes them.
    pub(crate) results: Vec<u8>,
}
