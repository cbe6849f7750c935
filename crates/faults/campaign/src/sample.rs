//! Turns draws into faults: a block, a thread and an occurrence, or a word of memory.

use std::collections::HashSet;
use warpguard_device::layout::{MIRRORS, ORIGIN};
use warpguard_device::{Allocation, Arena};
use warpguard_error::Result;
use warpguard_fault::{Corruption, Fault, Group, Limits, Place, SiteTally, Unit};
use warpguard_recording::Op;
use warpguard_replay::{Counted, Machine};
use warpguard_replay::{Script, Step, follow};
use warpguard_results::Draw;
use warpguard_results::Settings;

/// Finds the faults of draws that are all of one launch. The machine is at that launch. `shares`
/// has the sites of its replicas and its votes, if it is protected.
pub fn locate(
    machine: &mut Machine,
    settings: &Settings,
    limits: Limits,
    shares: &[SiteTally],
    draws: &[Draw],
) -> Result<Vec<Fault>> {
    let script = machine.script;
    let Some(launch) = draws.first().map(|draw| draw.launch) else { return Ok(Vec::new()) };
    let places = match settings.group {
        Group::Memory => words(script, settings, launch, draws),
        group => in_code(machine, group, limits, shares, draws)?,
    };
    Ok(faults(script, settings, draws, places))
}

/// The faults of draws among `lanes`, which all count as sites of the first launch.
pub fn in_lanes(
    script: &Script,
    settings: &Settings,
    lanes: &[Place],
    draws: &[Draw],
) -> Vec<Fault> {
    let places = draws.iter().map(|draw| (Unit::All, lanes[draw.site as usize]));
    faults(script, settings, draws, places.collect())
}

fn faults(
    script: &Script,
    settings: &Settings,
    draws: &[Draw],
    places: Vec<(Unit, Place)>,
) -> Vec<Fault> {
    let recording = crate::targets::id_hash(&script, settings);
    let fault = |(draw, (unit, place)): (&Draw, (Unit, Place))| Fault {
        recording,
        unit,
        launch: draw.launch as u64,
        place,
        corruption: Corruption { model: settings.model, bit: settings.bit, draw: draw.choices },
    };
    draws.iter().zip(places).map(fault).collect()
}

fn in_code(
    machine: &mut Machine,
    group: Group,
    limits: Limits,
    shares: &[SiteTally],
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
    let (shares, copies) = if shares.is_empty() { (&whole[..], 1) } else { (shares, MIRRORS) };
    // The sites of the replicas, and those of the votes, are each numbered through.
    let mut totals = [0; 2];
    shares.iter().for_each(|share| totals[usize::from(share.vote.is_some())] += share.sites);
    let nowhere = Place::Thread { group, block: 0, thread: 0, occurrence: 0 };
    let (mut places, mut before) = (vec![(Unit::Replica(0), nowhere); draws.len()], [0; 2]);
    for &SiteTally { vote, blocks, threads, sites, .. } in shares {
        let side = usize::from(vote.is_some());
        let own = |(draw, at): (&Draw, usize)| {
            let site = draw.site.checked_rem(totals[side])?.checked_sub(before[side])?;
            (draw.voter == vote.is_some() && site < sites).then_some((site, at))
        };
        let open = draws.iter().zip(0..).filter_map(own).collect();
        let all = blocks * if vote.is_some() { 1 } else { copies.into() };
        find_threads(
            machine,
            Counted { launch, vote, blocks: all, threads },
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

/// For each site and its index in `open`, calls `found` with that index, the thread's over all
/// blocks, and the site's among those of the thread.
fn find_threads(
    machine: &mut Machine,
    counted: Counted,
    limits: Limits,
    mut open: Vec<(u64, usize)>,
    mut found: impl FnMut(usize, u64, u64),
) -> Result<()> {
    while !open.is_empty() {
        open.sort_unstable_by(|a, b| b.cmp(a));
        let mut passed = 0;
        machine.count_sites(counted, limits, |first, counts| {
            for (thread, count) in
                (first..).zip(counts.iter().map(|count| u64::from_le_bytes(*count)))
            {
                while let Some((site, at)) = open.pop_if(|(site, _)| *site < passed + count) {
                    found(at, thread, site - passed);
                }
                passed += count;
            }
            !open.is_empty()
        })?;
        // A kernel that depends on scheduling may have run fewer instructions this time.
        open.retain_mut(|(site, _)| {
            site.checked_rem(passed).map(|within| *site = within).is_some()
        });
    }
    Ok(())
}

/// Calls `visit` before each launch, with the memory that kernels can see, until it gives `false`.
/// Pinned buffers that only serve for copies are not part of that.
fn walk_memory(
    script: &Script,
    mut visit: impl FnMut(usize, &mut dyn Iterator<Item = Allocation>) -> bool,
) {
    let mut arena = Arena::default();
    let mut shared = HashSet::new();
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
                    .filter(|a| a.address >= ORIGIN || shared.contains(&a.address));
                if !visit(index, &mut visible) {
                    return;
                }
            }
            Step::Read(_) => {}
        }
    }
}

/// The words of memory before each launch, in all its copies.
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

fn words(
    script: &Script,
    settings: &Settings,
    launch: usize,
    draws: &[Draw],
) -> Vec<(Unit, Place)> {
    let size = Fault::word_size(settings.selection());
    // Each allocation's address, after the number of words before it.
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
