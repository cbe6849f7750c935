//! Puts a profile together from times, resources and counters.

use crate::bench::compile_all;
use crate::{
    Bench, BlackBoxProfile, Bound, Granularity, KernelProfile, Meter, Profile, Times, median_times,
};
use warpguard_device::layout::{COUNTS, GRANULE};
use warpguard_device::{Arena, Backing, DeviceInfo, DeviceKind, LaunchShape};
use warpguard_error::{Error, Result};
use warpguard_ir::Family;
use warpguard_passes::count::{self, Events, SECTOR};
use warpguard_passes::replicate::KernelTraits;
use warpguard_protect::Class;
use warpguard_recording::Op;
use warpguard_replay::{Call, Script, ScriptLaunch, Step, Work, follow};

/// The warp instructions that an SM issues in a cycle.
const SCHEDULERS: f64 = 4.0;
/// The fields of a kernel's profile that are estimated, and not measured.
const ESTIMATES: [&str; 9] = [
    "occupancy",
    "sm_share",
    "warp_efficiency",
    "global_load_efficiency",
    "shared_efficiency",
    "bytes_read",
    "bytes_written",
    "bytes_moved",
    "bound",
];

/// One launch of a kernel.
struct Sample<'a> {
    call: &'a Call<'a>,
    nanos: u64,
    /// The bytes of the buffers that it is given; or of all buffers, if it is given none.
    reach: u64,
}

/// Profiles a script. The kernels' rows cover only the launches that are `chosen`. A bench can be
/// profiled only once.
pub fn profile(bench: &mut Bench, chosen: &[bool]) -> Result<Profile> {
    let script = bench.script;
    let [whole, each] = median_times(|| {
        Ok([bench.replay(None, Granularity::Run)?, bench.replay(None, Granularity::Launches)?])
    })?;
    let energy = Meter::find(bench.device.info())
        .map(|meter| meter.measure(|| bench.replay(None, Granularity::Run).map(drop)));
    let counters = counters(bench, chosen)?;
    let mut kernels = Vec::new();
    for (index, (samples, counters)) in
        samples(script, &each, chosen).iter().zip(counters.chunks(count::SIZE as usize)).enumerate()
    {
        if !samples.is_empty() {
            kernels.push(describe(bench, index, samples, count::totals(counters))?);
        }
    }
    let uploads = script.steps.iter().filter_map(|step| match step {
        Step::Change(Op::Write { data, .. }) => Some(data.len() as u64),
        _ => None,
    });
    let info = bench.device.info();
    // The CPU device has no registers to run out of.
    let class = (info.kind == DeviceKind::Cpu).then_some("class");
    Ok(Profile {
        device: info.kind,
        device_name: info.name.clone(),
        launches: script.launch_count(),
        device_ns: whole.device,
        to_device_ns: whole.to_device,
        to_host_ns: whole.to_host,
        to_device_bytes: uploads.sum(),
        to_host_bytes: script.reads.iter().filter(|read| !read.implied).map(|read| read.len).sum(),
        energy: energy.transpose()?.flatten(),
        kernels,
        black_boxes: black_boxes(bench, &each, chosen)?,
        estimates: ESTIMATES.into_iter().chain(class).map(String::from).collect(),
        covered: script.covered(),
        uncovered: script.uncovered(),
    })
}

/// Replays once with kernels that count, and gives the counters of each.
fn counters(bench: &mut Bench, chosen: &[bool]) -> Result<Vec<u8>> {
    let script = bench.script;
    let size = count::SIZE * script.kernels.len() as u64;
    if size == 0 {
        return Ok(Vec::new());
    }
    bench.device.map(COUNTS..COUNTS + size.next_multiple_of(GRANULE), Backing::Device)?;
    let counting = compile_all(&*bench.device, script, |index| {
        let kernel = &script.kernels[index];
        let (module, placement) = &script.modules[kernel.module];
        warpguard_passes::counted(
            module,
            &kernel.name,
            placement,
            COUNTS + count::SIZE * index as u64,
        )
        .map_err(|refusal| Error::Target(refusal.to_string()))
    })?;
    let substitute = |(launch, chosen): (&ScriptLaunch, &bool)| {
        Some(counting[launch.call().filter(|_| *chosen)?.kernel as usize])
    };
    bench.substitutes = script.launches.iter().zip(chosen).map(substitute).collect();
    let replayed = bench.replay(None, Granularity::Run);
    bench.substitutes.clear();
    let mut bytes = vec![0; size as usize];
    replayed.and_then(|_| Ok(bench.device.read(COUNTS, &mut bytes)?)).map(|()| bytes)
}

/// The chosen launches of each kernel.
fn samples<'a>(script: &'a Script, times: &Times, chosen: &[bool]) -> Vec<Vec<Sample<'a>>> {
    let mut all: Vec<Vec<Sample>> = script.kernels.iter().map(|_| Vec::new()).collect();
    let mut arena = Arena::default();
    for step in &script.steps {
        match *step {
            Step::Change(ref op) => follow(&mut arena, op),
            Step::Launch(index) => {
                let Some(call) = script.launches[index].call().filter(|_| chosen[index]) else {
                    continue;
                };
                let words = call.params.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
                let mut given: Vec<_> = words.filter_map(|word| arena.containing(word)).collect();
                given.sort_by_key(|buffer| buffer.address);
                given.dedup();
                if given.is_empty() {
                    given.extend(arena.allocations());
                }
                let (nanos, reach) =
                    (times.launches[index], given.iter().map(|buffer| buffer.size).sum());
                all[call.kernel as usize].push(Sample { call, nanos, reach });
            }
            Step::Read(_) => {}
        }
    }
    all
}

/// A launch's occupancy and its share of the SMs, if an SM holds `resident` of its blocks.
fn shares(info: &DeviceInfo, shape: &LaunchShape, resident: u32) -> [f64; 2] {
    let (blocks, sms) = (shape.grid.count(), u64::from(info.sm_count));
    let threads =
        blocks.div_ceil(sms).min(resident.into()) * shape.block.count().next_multiple_of(32);
    [threads as f64 / f64::from(info.threads_per_sm), blocks.min(sms) as f64 / sms as f64]
}

/// The profiles of the black boxes in the chosen launches, in the order of their first launches.
fn black_boxes(bench: &Bench, times: &Times, chosen: &[bool]) -> Result<Vec<BlackBoxProfile>> {
    let (script, mut rows) = (bench.script, Vec::<BlackBoxProfile>::new());
    for (index, launch) in script.launches.iter().enumerate().filter(|(index, _)| chosen[*index]) {
        let (Some(call), Work::Opaque(opaque)) =
            (bench.black_boxes.call(script, index), &launch.work)
        else {
            continue;
        };
        let at = rows.iter().position(|row| row.mangled == opaque.name).unwrap_or_else(|| {
            let (name, mangled) = (warpguard_ptx::plain_name(&opaque.name), opaque.name.clone());
            rows.push(BlackBoxProfile { name, mangled, ..BlackBoxProfile::default() });
            rows.len() - 1
        });
        let resident = bench.device.native().occupancy(&call)?.resident;
        let [of_threads, of_sms] = shares(bench.device.info(), &call.shape, resident);
        let (row, nanos) = (&mut rows[at], times.launches[index].max(1));
        (row.launches, row.time_ns) = (row.launches + 1, row.time_ns + nanos);
        let weight = nanos as f64 / row.time_ns as f64;
        row.occupancy += weight * (of_threads - row.occupancy);
        row.sm_share += weight * (of_sms - row.sm_share);
    }
    Ok(rows)
}

/// The profile of the kernel `index`, from its launches and its counters.
fn describe(
    bench: &Bench,
    index: usize,
    samples: &[Sample],
    (events, families): (Events, [u64; Family::ALL.len()]),
) -> Result<KernelProfile> {
    let (info, kernel) = (bench.device.info(), &bench.script.kernels[index]);
    let (traits, sms) = (KernelTraits::of(&kernel.prepared), u64::from(info.sm_count));
    let total: f64 = samples.iter().map(|sample| sample.nanos.max(1) as f64).sum();
    let (mut registers, mut shared, mut occupancy, mut sm_share) = (0, 0, 0.0, 0.0);
    let mut classes = [0.0; Class::ALL.len()];
    for Sample { call: Call { shape, .. }, nanos, .. } in samples {
        let (resources, weight) =
            (bench.device.resources(bench.kernels[index], shape)?, (*nanos).max(1) as f64 / total);
        let [of_threads, of_sms] = shares(info, shape, resources.resident);
        (occupancy, sm_share) = (occupancy + weight * of_threads, sm_share + weight * of_sms);
        classes[Class::of(info, shape, resources.resident, 2, &traits) as usize] += weight;
        (registers, shared) = (registers.max(resources.registers), shared.max(shape.shared));
    }
    let ratio = |part: u64, whole: u64| (whole > 0).then(|| part as f64 / whole as f64);
    let reach: u64 = samples.iter().map(|sample| sample.reach).sum();
    let [bytes_read, bytes_written] =
        [events.load_sectors, events.store_sectors].map(|sectors| sectors * SECTOR);
    let bytes_moved = bytes_read.min(reach) + bytes_written.min(reach);
    let moving = bytes_moved as f64 / info.bandwidth as f64;
    let computing = events.working as f64 / (SCHEDULERS * (sms * info.clock) as f64);
    let class =
        Class::ALL.iter().max_by(|a, b| classes[**a as usize].total_cmp(&classes[**b as usize]));
    let counts = Family::ALL.iter().zip(families).filter(|(_, count)| *count > 0);
    Ok(KernelProfile {
        name: bench.script.display_name(index),
        mangled: kernel.name.clone(),
        launches: samples.len() as u64,
        time_ns: samples.iter().map(|sample| sample.nanos).sum(),
        registers: (info.kind == DeviceKind::Cuda).then_some(registers),
        shared_bytes: traits.shared.map_or(0, |(fixed, _)| fixed) + shared,
        occupancy,
        sm_share,
        warp_efficiency: ratio(events.lanes, 32 * events.issued).unwrap_or(0.0),
        global_load_efficiency: ratio(events.load_bytes, bytes_read),
        shared_efficiency: ratio(events.least_passes, events.passes),
        bytes_read,
        bytes_written,
        bytes_moved,
        instructions: counts.map(|(family, count)| (family.to_string(), count)).collect(),
        bound: if moving > computing { Bound::Memory } else { Bound::Compute },
        class: class.copied().unwrap_or(Class::Friendly),
    })
}
