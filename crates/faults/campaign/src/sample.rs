//! Turns draws into faults. A draw is a trial's randomly chosen launch and site number; a fault has
//! a block, a thread and an occurrence, or a word of memory.

use std::collections::HashSet;
use warpguard_device::layout::{MIRRORS, ORIGIN};
use warpguard_device::{Allocation, Arena};
use warpguard_error::Result;
use warpguard_fault::{Corruption, Fault, Group, Limits, Place, SiteTally, Unit};
use warpguard_passes::texture_table::{TABLE, TABLE_BYTES};
use warpguard_recording::Op;
use warpguard_replay::{CountedThreads, Machine, Script, Step, follow};
use warpguard_results::{Draw, Settings};

/// Turns draws that are all of one launch into faults. The machine must be at that launch.
/// `tallies` has the sites of its replicas and its votes, if it is protected.
pub fn locate(
    machine: &mut Machine,
    settings: &Settings,
    id_hash: u32,
    limits: Limits,
    tallies: &[SiteTally],
    draws: &[Draw],
) -> Result<Vec<Fault>> {
    let script = machine.script;
    let Some(launch) = draws.first().map(|draw| draw.launch) else { return Ok(Vec::new()) };
    let places = match settings.group {
        Group::Memory => in_memory(script, settings, launch, draws),
        group => in_code(machine, group, limits, tallies, draws)?,
    };
    Ok(faults(id_hash, settings, draws, places))
}

/// Turns draws into lasting faults. Their sites are indices into `lanes`.
pub fn in_lanes(id_hash: u32, settings: &Settings, lanes: &[Place], draws: &[Draw]) -> Vec<Fault> {
    let places = draws.iter().map(|draw| (Unit::All, lanes[draw.site as usize]));
    faults(id_hash, settings, draws, places.collect())
}

pub fn faults(
    recording: u32,
    settings: &Settings,
    draws: &[Draw],
    places: Vec<(Unit, Place)>,
) -> Vec<Fault> {
    let fault = |(draw, (unit, place)): (&Draw, (Unit, Place))| Fault {
        recording,
        unit,
        launch: draw.launch as u64,
        place,
        corruption: Corruption { model: settings.model, bit: settings.bit, draw: draw.choices },
    };
    draws.iter().zip(places).map(fault).collect()
}

/// Finds the thread and the occurrence of each draw, by counting the sites of each thread.
fn in_code(
    machine: &mut Machine,
    group: Group,
    limits: Limits,
    tallies: &[SiteTally],
    draws: &[Draw],
) -> Result<Vec<(Unit, Place)>> {
    let launch = draws[0].launch;
    let shape =
        machine.script.launches[launch].call().expect("opaque launches have no sites").shape;
    let (blocks, threads) = (shape.grid.count(), shape.block.count());
    let whole = [SiteTally {
        launch: launch as u64,
        vote: None,
        blocks,
        threads,
        sites: u64::MAX,
        fuel: 0,
    }];
    let (tallies, copies) = if tallies.is_empty() { (&whole[..], 1) } else { (tallies, MIRRORS) };
    // The sites of all replicas are numbered consecutively, and so are those of all votes. In
    // `totals` and `before`, index 0 is for the replicas and 1 for the votes.
    let mut totals = [0; 2];
    tallies.iter().for_each(|tally| totals[usize::from(tally.vote.is_some())] += tally.sites);
    // A draw keeps this place only if its kernel depends on scheduling, and has no site at all in
    // the run that counts them.
    let first_site = Place::Thread { group, block: 0, thread: 0, occurrence: 0 };
    let (mut places, mut before) = (vec![(Unit::Replica(0), first_site); draws.len()], [0; 2]);
    for &SiteTally { vote, blocks, threads, sites, .. } in tallies {
        let side = usize::from(vote.is_some());
        let site_in_tally = |(draw, at): (&Draw, usize)| {
            let site = draw.site.checked_rem(totals[side])?.checked_sub(before[side])?;
            (draw.voter == vote.is_some() && site < sites).then_some((site, at))
        };
        let open = draws.iter().zip(0..).filter_map(site_in_tally).collect();
        let all = blocks * if vote.is_some() { 1 } else { copies.into() };
        find_threads(
            machine,
            CountedThreads { launch, vote, blocks: all, threads },
            limits,
            open,
            |at, thread, occurrence| {
                let (block, thread) = (thread / threads, (thread % threads) as u32);
                let unit = vote.map_or(Unit::Replica((block / blocks) as u32), Unit::Vote);
                places[at] =
                    (unit, Place::Thread { group, block: block % blocks, thread, occurrence });
            },
        )?;
        before[side] += sites;
    }
    Ok(places)
}

/// Finds the thread of each site in `open`, which holds sites with the indices of their draws.
/// `found` gets the draw's index, the thread's index over all blocks, and the site's index within
/// the thread.
fn find_threads(
    machine: &mut Machine,
    counted: CountedThreads,
    limits: Limits,
    mut open: Vec<(u64, usize)>,
    mut found: impl FnMut(usize, u64, u64),
) -> Result<()> {
    while !open.is_empty() {
        open.sort_unstable();
        let sites: Vec<u64> = open.iter().map(|(site, _)| *site).collect();
        let (places, passed) = machine.find_sites(counted, limits, &sites)?;
        for ((_, at), (thread, occurrence)) in open.drain(..places.len()).zip(places) {
            found(at, thread, occurrence);
        }
        // A kernel that depends on scheduling may have run fewer instructions this time.
        open.retain_mut(|(site, _)| {
            site.checked_rem(passed).map(|within| *site = within).is_some()
        });
    }
    Ok(())
}

/// Calls `visit` before each launch, with its index and the memory that kernels can see, until that
/// returns `false`. Pinned buffers that only serve for copies are not part of that memory.
fn walk_memory(
    script: &Script,
    mut visit: impl FnMut(usize, &mut dyn Iterator<Item = Allocation>) -> bool,
) {
    let mut arena = Arena::default();
    let mut shared = HashSet::new();
    // The table of textures is warpguard's own, and no data of the program.
    let table = script.modules.iter().find_map(|(_, placement)| placement.variables.get(TABLE));
    let table = table.map(|&address| Allocation { address, size: TABLE_BYTES });
    for step in &script.steps {
        match *step {
            Step::Change(ref op) => {
                follow(&mut arena, op);
                match *op {
                    Op::Alloc { address, .. } => _ = shared.remove(&address),
                    Op::Expose { address } => _ = shared.insert(address),
                    _ => {}
                }
            }
            Step::Launch(index) => {
                let mut visible = arena
                    .allocations()
                    .filter(|buffer| Some(*buffer) != table)
                    .filter(|buffer| buffer.address >= ORIGIN || shared.contains(&buffer.address));
                if !visit(index, &mut visible) {
                    return;
                }
            }
            Step::Read(_) => {}
        }
    }
}

/// The number of words in memory before each launch, counting every copy that faults can hit.
pub fn memory_sites(script: &Script, settings: &Settings) -> Vec<u64> {
    let size = Fault::word_size(settings.selection());
    let mut sites = Vec::new();
    walk_memory(script, |_, visible| {
        let words: u64 = visible.map(|allocation| allocation.size.div_ceil(size)).sum();
        sites.push(words * u64::from(settings.stored_copies()));
        true
    });
    sites
}

/// Finds the mirror and the address of each draw of a fault in memory.
fn in_memory(
    script: &Script,
    settings: &Settings,
    launch: usize,
    draws: &[Draw],
) -> Vec<(Unit, Place)> {
    let size = Fault::word_size(settings.selection());
    // For each allocation, the number of words before it and its address.
    let mut starts: Vec<(u64, u64)> = Vec::new();
    walk_memory(script, |index, visible| {
        if index == launch {
            let mut before = 0;
            for allocation in visible {
                starts.push((before, allocation.address));
                before += allocation.size.div_ceil(size);
            }
        }
        index < launch
    });
    let place = |draw: &Draw| {
        let copies = u64::from(settings.stored_copies());
        let (word, copy) = (draw.site / copies, (draw.site % copies) as u32);
        let (before, address) = starts[starts.partition_point(|(before, _)| *before <= word) - 1];
        (Unit::Replica(copy), Place::Memory { address: address + size * (word - before) })
    };
    draws.iter().map(place).collect()
}
