//! The kernels that a protector has made, and what it knows of the program's own.

use crate::{Build, Error, Plain, Result};
use std::collections::HashMap;
use std::sync::Arc;
use warpguard_device::{Device, LaunchShape, Resources};
use warpguard_passes::{check_ranges, prepare};
use warpguard_passes::replicate::{Options, Replica, replicate};
use warpguard_passes::Prepared;
use warpguard_ptx::plain_name;

#[derive(Default)]
pub struct Builds {
    /// By the program's kernel.
    replicas: HashMap<(u32, Options), Arc<Build>>,
    checked: HashMap<u32, Option<Arc<Build>>>,
    voter: Option<Arc<Build>>,
    /// Resources are those of the plain build, so that a guard changes no decision.
    plain: Plain,
    /// By the build, the threads of a block and its shared memory.
    resources: HashMap<(u32, u64, u32), Resources>,
}

impl Builds {
    pub fn replica(
        &mut self,
        kernel: u32,
        prepared: &Prepared,
        options: Options,
    ) -> Result<Arc<Build>> {
        if let Some(build) = self.replicas.get(&(kernel, options)) {
            return Ok(build.clone());
        }
        let name = prepared.name().to_owned();
        let Replica { body, prologue } = replicate(prepared, &options).map_err(|refusal| {
            let name = plain_name(&name);
            Error::Refused(format!(
                "`{name}` can't be replicated so: {refusal}; try `--scheme serial`"
            ))
        })?;
        let (id, shares_inputs) = (self.next_id(), options.outputs.is_some());
        let build = Arc::new(Build { id, name, body, prologue: Some(prologue), shares_inputs });
        self.replicas.insert((kernel, options), build.clone());
        Ok(build)
    }

    fn next_id(&self) -> u32 {
        (self.replicas.len() + self.checked.len()) as u32 + 1
    }

    /// `None` if the kernel has no accumulator to check.
    pub fn checked(&mut self, kernel: u32, prepared: &Prepared, clamp: bool) -> Option<Arc<Build>> {
        let id = self.next_id();
        let make = || {
            let (name, body) =
                (prepared.name().to_owned(), check_ranges(prepared, clamp)?);
            Some(Arc::new(Build { id, name, body, prologue: None, shares_inputs: false }))
        };
        self.checked.entry(kernel).or_insert_with(make).clone()
    }

    pub fn voter(&mut self) -> Arc<Build> {
        let make = || {
            let text = warpguard_ptx::parse(include_str!("vote.ptx")).expect("the tests parse it");
            let body = prepare(&text, "compare", &Default::default()).expect("the tests prepare it");
            Arc::new(Build {
                id: 0,
                name: "compare".into(),
                body,
                prologue: None,
                shares_inputs: false,
            })
        };
        self.voter.get_or_insert_with(make).clone()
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
