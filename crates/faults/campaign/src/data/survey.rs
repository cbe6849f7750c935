//! One replay without a fault, which finds what each launch writes and of what type that is.

use super::buffers::Buffers;
use super::guard::{Guard, Types};
use super::written::{self, Written};
use super::{Region, Regions};
use crate::baseline::Baseline;
use crate::targets::targets;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use warpguard_device::layout::type_byte;
use warpguard_device::{ElementType, RangeSet, is_likely_integer};
use warpguard_error::{Error, Result};
use warpguard_fault::{Group, LaunchMode};
use warpguard_replay::{Machine, Step};
use warpguard_results::{Settings, name_filter};

const MOST_REGIONS: usize = 4 << 20;
/// How far before its output a kernel's pointer may lie, as for a padded image.
const PADDING: u64 = 64 << 10;
/// So many bytes of a black box's output are looked at, to see whether `--dtype` can be its type.
const SAMPLE: u64 = 4096;

#[derive(Default)]
pub struct Survey {
    pub regions: Regions,
    /// The guard of each black box that comes right after a kernel with PTX.
    pub guards: HashMap<usize, Guard>,
    /// What the chosen launches and all later steps write.
    pub written: RangeSet,
}

/// A launch of a black box, as a later one with the same kernel and parameters needs it.
struct Earlier {
    launch: usize,
    written: Vec<Written>,
    /// The number of the host's reads before it.
    reads: usize,
}

struct Surveyor<'a, 's> {
    machine: &'a mut Machine<'s>,
    baseline: &'a Baseline,
    settings: &'a Settings,
    buffers: Buffers<'s>,
    types: Types,
    earlier: HashMap<(&'s str, &'s [u8]), Earlier>,
    reads: usize,
    /// The buffers that have their faults of the group `memory`.
    placed: HashSet<usize>,
    found: Survey,
}

/// The machine must have measured the baseline, and have no protection. It ends up rewound.
pub fn survey(machine: &mut Machine, baseline: &Baseline, settings: &Settings) -> Result<Survey> {
    let script = machine.script;
    let (chosen, is_wanted) =
        (targets(script, settings)?, name_filter("--buffer", &settings.buffer)?);
    let first = chosen.iter().position(|is_chosen| *is_chosen).unwrap_or(0);
    machine.rewind()?;
    machine.clear()?;
    machine.device.fill(type_byte(script.extent.start), script.memory() / 2, 0)?;
    let (types, earlier, reads, placed, found) = Default::default();
    let buffers = Buffers::new(script);
    let mut surveyor =
        Surveyor { machine, baseline, settings, buffers, types, earlier, reads, placed, found };
    let mut seen = Vec::new();
    for (at, step) in script.steps.iter().enumerate() {
        match *step {
            Step::Change(ref op) if surveyor.machine.skips(op) => {}
            Step::Change(ref op) => {
                surveyor.machine.change(op)?;
                surveyor.buffers.follow(op);
                surveyor.types.follow(op);
                let written = op.written().filter(|_| at > script.launches[first].step);
                written.inspect(|&(address, len)| {
                    surveyor.found.written.insert(address..address + len)
                });
            }
            Step::Read(_) => surveyor.reads += 1,
            Step::Launch(index) => {
                let mut regions = surveyor.launch(index, chosen[index], index >= first)?;
                regions.retain(|region| {
                    region.elements() > 0 && settings.selection().admits(8 * u32::from(region.size))
                });
                regions.sort_by_key(|region| region.range.start);
                for region in regions {
                    match is_wanted(&surveyor.buffers.all[region.buffer].name) {
                        true => surveyor.found.regions.push(region),
                        false if seen.len() < MOST_REGIONS => seen.push((index, region.buffer)),
                        false => {}
                    }
                }
                if surveyor.found.regions.regions.len() > MOST_REGIONS {
                    return Err(Error::Target(format!(
                        "the launches write more than {MOST_REGIONS} separate runs of elements; choose fewer with --launch"
                    )));
                }
            }
        }
    }
    let Surveyor { machine, buffers, mut found, .. } = surveyor;
    found.regions.buffers = buffers.all;
    if found.regions.total() == 0 && !seen.is_empty() {
        return Err(no_buffer_matches(
            settings,
            seen.iter().map(|&(_, index)| &*found.regions.buffers[index].name),
        ));
    }
    let is_named = |buffer: usize| buffer < script.labels.buffers.len();
    let has_only_named = found.regions.regions.iter().all(|region| is_named(region.buffer));
    seen.retain(|(_, buffer)| {
        settings.group == Group::Output && (is_named(*buffer) || !has_only_named)
    });
    found.regions.left_out = seen.into_iter().map(|(launch, _)| launch).collect();
    found.regions.left_out.dedup();
    found.regions.require_room(settings)?;
    machine.rewind().map(|()| found)
}

fn no_buffer_matches<'a>(settings: &Settings, names: impl Iterator<Item = &'a str>) -> Error {
    let mut known = HashSet::new();
    let names: Vec<&str> = names.filter(|name| known.insert(*name)).take(8).collect();
    let (what, hint) = match settings.group {
        Group::Output => ("write", ". For weights, give --group memory"),
        _ => ("have", ". For activations, give --group output"),
    };
    Error::Input(format!(
        "--buffer `{}` matches no buffer; the chosen launches {what} such ones as {}{hint}",
        settings.buffer.as_deref().unwrap_or_default(),
        names.join(", ")
    ))
}

impl<'s> Surveyor<'_, 's> {
    /// Runs a launch, and gives its regions if it `is_chosen`. If it `is_studied`, it is not before
    /// the first chosen one.
    fn launch(&mut self, launch: usize, is_chosen: bool, is_studied: bool) -> Result<Vec<Region>> {
        let (script, mut regions) = (self.machine.script, Vec::new());
        self.buffers.begin_launch(launch);
        if is_chosen && self.settings.group == Group::Memory && self.settings.hits_elements() {
            for buffer in
                Vec::from_iter(self.buffers.existing().filter(|buffer| self.placed.insert(*buffer)))
            {
                let range = self.buffers.all[buffer].range.clone();
                regions.push(
                    self.region(launch, Written { range, buffer, dtype: None, is_copy: false })?,
                );
            }
        }
        let (call, is_black_box) =
            (script.launches[launch].call(), self.machine.runs_black_box(launch));
        if launch < script.labels.start || call.is_none() && !is_black_box {
            let step = &script.steps[script.launches[launch].step];
            return self.machine.step(step, self.baseline.limits(script, launch)).map(|()| regions);
        }
        self.machine.commit(script.launches[launch].step)?;
        let written = match call {
            Some(call) => {
                let mode = LaunchMode::Tally { types: true };
                self.machine.launch(call, self.baseline.limits(script, launch), mode)?;
                written::by_stores(&*self.machine.device, &script.extent, &self.buffers)?
            }
            None => self.launch_black_box(launch, is_studied)?,
        };
        for written in self.with_named_outputs(launch, written) {
            let region = self.region(launch, written)?;
            self.types.forget(&region.range);
            match (region.is_float, is_black_box) {
                (true, _) => self.types.floats.insert(region.range.clone()),
                (false, true) => self.types.of_black_boxes.insert(region.range.clone()),
                (false, false) => {}
            }
            if is_studied && is_black_box {
                self.found.written.insert(region.range.clone());
            }
            regions.extend((is_chosen && self.settings.group == Group::Output).then_some(region));
        }
        Ok(regions)
    }

    fn launch_black_box(&mut self, launch: usize, is_studied: bool) -> Result<Vec<Written>> {
        let script = self.machine.script;
        if is_studied && launch > 0 && script.launches[launch - 1].call().is_some() {
            let floats = self
                .buffers
                .named()
                .filter(|&buffer| self.buffers.dtype(buffer).is_some_and(ElementType::is_float));
            let floats = floats.map(|buffer| self.buffers.all[buffer].range.clone());
            self.found.guards.insert(
                launch,
                Guard::new(&*self.machine.device, &script.extent, &self.types, floats)?,
            );
        }
        self.machine.launch_opaque(launch)?;
        self.types.of_black_boxes.insert(script.variable_copies.clone());
        let pages = written::changed_pages(&*self.machine.device, &script.extent)?;
        let mut written = written::by_changes(&*self.machine.device, &pages, &self.buffers)?;
        pages.into_iter().filter(|_| is_studied).for_each(|run| self.found.written.insert(run));

        // A launch that is repeated, as in a timing loop, writes what is there already.
        let key = (script.kernel_name(launch), script.launches[launch].params());
        if let Some(earlier) = self.earlier.remove(&key) {
            let digest = |launch: usize| self.baseline.launches[launch].digest;
            let is_repeated =
                digest(earlier.launch) == digest(launch) && earlier.reads == self.reads;
            self.found.regions.unread.extend(is_repeated.then_some(earlier.launch));
            let changed: HashSet<usize> = written.iter().map(|part| part.buffer).collect();
            let parts = earlier.written.into_iter().flat_map(|part| self.buffers.split(part.range));
            let unchanged = parts.filter(|(_, buffer)| !changed.contains(buffer));
            written.extend(unchanged.map(|(range, buffer)| Written {
                range,
                buffer,
                dtype: None,
                is_copy: false,
            }));
        }
        self.earlier.insert(key, Earlier { launch, written: written.clone(), reads: self.reads });
        Ok(written)
    }

    /// Replaces what was found within the launch's named outputs by those as a whole. An output that
    /// the launch neither changes nor points to is another's.
    fn with_named_outputs(&self, launch: usize, found: Vec<Written>) -> Vec<Written> {
        let params = self.machine.script.launches[launch].params();
        let words = || params.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let (mut all, mut taken) = (Vec::new(), RangeSet::default());
        for &buffer in &self.buffers.outputs {
            let range @ Range { start, end } = self.buffers.all[buffer].range.clone();
            let is_changed =
                found.iter().any(|part| part.range.start < end && start < part.range.end);
            if is_changed || words().any(|word| (start - PADDING..end).contains(&word)) {
                taken.insert(range.clone());
                all.push(Written { range, buffer, dtype: None, is_copy: false });
            }
        }
        for part in found {
            all.extend(
                taken.missing(&part.range).into_iter().map(|range| Written { range, ..part }),
            );
        }
        all
    }

    /// The whole elements that hold what was written.
    fn region(
        &self,
        launch: usize,
        Written { range, buffer, dtype, is_copy }: Written,
    ) -> Result<Region> {
        let (named, whole) = (self.buffers.dtype(buffer), &self.buffers.all[buffer].range);
        let mut is_float = named.or(dtype.filter(|_| !is_copy)).is_some_and(ElementType::is_float);
        let mut dtype = named.or(dtype);
        if let Some(declared) = self
            .settings
            .tolerance
            .dtype
            .filter(|ty| ty.is_float() && !is_float && dtype.is_none_or(|stored| stored == *ty))
        {
            let start = range.start / declared.size() as u64 * declared.size() as u64;
            let mut sample = vec![0; SAMPLE.min(range.end - start) as usize];
            self.machine.device.read(start, &mut sample)?;
            is_float = !sample
                .chunks_exact(declared.size())
                .any(|bytes| is_likely_integer(bytes, declared));
            dtype = dtype.or(is_float.then_some(declared));
        }
        let size = dtype.map_or(4, ElementType::size) as u64;
        let start = (range.start / size * size).max(whole.start.next_multiple_of(size));
        let end = range.end.next_multiple_of(size).min(whole.end / size * size).max(start);
        Ok(Region { launch, range: start..end, size: size as u8, is_float, buffer })
    }
}
