//! The hashes that identify a script.

use super::Script;
use std::hash::Hasher;
use twox_hash::XxHash3_64;
use warpguard_device::{Alias, LaunchShape};
use warpguard_ptx::Function;
use warpguard_recording::Op;

impl Script<'_> {
    /// The code hash and the data hash. Fault IDs hold the first, so its formula must not change.
    /// It leaves out the kernels' names: nvcc puts a number that changes with each build into those
    /// of unnamed namespaces.
    pub(super) fn hashes(&self) -> (u32, u64) {
        let (mut code, mut data) = (XxHash3_64::new(), XxHash3_64::new());
        let mut aliases_by_kernel = Vec::new();
        for op in self.recording.ops() {
            match &op {
                Op::Kernel { module, name, aliases, .. } => {
                    aliases_by_kernel.push(aliases.clone());
                    let kernel = self.modules[*module as usize].0.function(name);
                    kernel
                        .into_iter()
                        .flat_map(Function::instructions)
                        .for_each(|i| code.write(i.mnemonic().as_bytes()));
                }
                Op::Launch(launch) => {
                    let LaunchShape { grid: g, block: b, shared, .. } = launch.shape;
                    [launch.kernel, g.x, g.y, g.z, b.x, b.y, b.z, shared]
                        .iter()
                        .for_each(|n| code.write(&n.to_le_bytes()));
                    let kernel = &self.kernels[launch.kernel as usize];
                    let aliases = &aliases_by_kernel[launch.kernel as usize];
                    let params = Alias::with_arena_addresses(aliases, launch.params);
                    let used =
                        kernel.used_params.iter().filter_map(|range| params.get(range.clone()));
                    used.for_each(|bytes| data.write(bytes));
                }
                Op::Opaque(opaque) => {
                    code.write(b"opaque");
                    opaque.repeat.as_ref().inspect(|repeat| {
                        code.write(
                            &[repeat.shape.grid.count(), repeat.shape.block.count()]
                                .map(u64::to_le_bytes)
                                .concat(),
                        )
                    });
                }
                Op::Module { ptx: bytes, .. } | Op::Write { data: bytes, .. } => data.write(bytes),
                Op::Label(label) => data.write(&serde_json::to_vec(label).unwrap_or_default()),
                Op::Fill { pattern, .. } => data.write(&pattern.to_le_bytes()),
                Op::Read { address, len, .. } | Op::Copy { from: address, len, .. } => {
                    data.write(&[address.to_le_bytes(), len.to_le_bytes()].concat());
                }
                _ => {}
            }
            if let Some((address, len)) = op.written().filter(|_| !matches!(op, Op::Effect { .. }))
            {
                data.write(&[address.to_le_bytes(), len.to_le_bytes()].concat());
            }
        }
        (code.finish() as u32, data.finish() ^ code.finish())
    }
}
