//! Numbers the kernels that protection makes, and finds what they need of the device.
//!
//! A *build* is a kernel as protection has rewritten it. Its *resources* are its registers, and how
//! many of its blocks an SM can hold.

use crate::{Build, PlainLauncher, Result};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::{Device, LaunchShape, Resources};
use warpguard_passes::Prepared;
use warpguard_passes::replicate::Replica;

#[derive(Default)]
pub struct Builds {
    count: u32,
    /// Resources are those of the build without a sandbox, so that `--guard` changes no decision.
    plain: PlainLauncher,
    /// By the build's ID, the threads of a block and its shared memory.
    resources: HashMap<(u32, u64, u32), Resources>,
}

impl Builds {
    fn numbered(&mut self, body: Prepared) -> Build {
        self.count += 1;
        Build {
            id: self.count,
            name: body.name().to_owned(),
            body,
            prologue: None,
            shares_inputs: false,
        }
    }

    /// A kernel that runs as it is.
    pub fn add(&mut self, body: Prepared) -> Arc<Build> {
        Arc::new(self.numbered(body))
    }

    /// One of warpguard's own kernels, from the PTX text that defines it.
    pub fn add_builtin(&mut self, ptx: &str, name: &str) -> Arc<Build> {
        let module = warpguard_ptx::parse(ptx).expect("the tests parse it");
        let body = warpguard_passes::prepare(&module, name, &Default::default());
        self.add(body.expect("the tests prepare it"))
    }

    pub fn add_replica(
        &mut self,
        Replica { body, prologue }: Replica,
        shares_inputs: bool,
    ) -> Arc<Build> {
        Arc::new(Build { prologue: Some(prologue), shares_inputs, ..self.numbered(body) })
    }

    pub fn resources(
        &mut self,
        device: &dyn Device,
        build: &Build,
        shape: LaunchShape,
    ) -> Result<Resources> {
        let key = (build.id, shape.block.count(), shape.shared);
        if let Some(known) = self.resources.get(&key).filter(|_| !shape.cooperative) {
            return Ok(*known);
        }
        let found =
            device.resources(self.plain.kernel(device, build, false)?, &build.fit(shape))?;
        self.resources.extend((!shape.cooperative).then_some((key, found)));
        Ok(found)
    }
}
