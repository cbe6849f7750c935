//! The tables of a profile and of a plan, which the terminal shows too.

use crate::table::{Cell, Table};
use crate::units;
use warpguard_harden::{KernelCosts, Summary};
use warpguard_profile::{BlackBoxProfile, Energy, KernelProfile, Profile};
use warpguard_protect::PlanEntry;
use warpguard_results::percent;

pub const LEGEND: &str =
    "~ marks an estimate, and - what the device can't measure or the kernel doesn't do.";

/// The tables of a profile that have any rows.
pub fn kernels(profile: &Profile) -> Vec<Table> {
    let row = |kernel: &BlackBoxProfile| {
        let (launches, time) = (Cell::count(kernel.launches), Cell::time(kernel.time_ns));
        vec![
            Cell::text(&kernel.name),
            launches,
            time,
            Cell::share(kernel.occupancy),
            Cell::share(kernel.sm_share),
        ]
    };
    let heads = ["black box", "launches", "time", "~occupancy", "~SMs in use"];
    let black_boxes = Table::new(heads, profile.black_boxes.iter().map(row));
    let covered = (!profile.kernels.is_empty()).then(|| covered_kernels(profile));
    covered
        .into_iter()
        .flatten()
        .chain((!profile.black_boxes.is_empty()).then_some(black_boxes))
        .collect()
}

/// The resources, the efficiencies and the mix of instructions of the kernels that are covered.
fn covered_kernels(profile: &Profile) -> [Table; 3] {
    // A column's heading, its key in `Profile::estimates`, and its cell for a kernel.
    type Column<'a> = (&'a str, &'a str, &'a dyn Fn(&KernelProfile) -> Cell);
    let table = |columns: &[Column]| {
        let head = |(head, key, _): &Column| match profile
            .estimates
            .iter()
            .any(|estimate| estimate == key)
        {
            true => format!("~{head}"),
            false => head.to_string(),
        };
        let heads: Vec<String> =
            std::iter::once("kernel".into()).chain(columns.iter().map(head)).collect();
        let row = |kernel: &KernelProfile| {
            std::iter::once(Cell::text(&kernel.name))
                .chain(columns.iter().map(|column| column.2(kernel)))
                .collect()
        };
        Table::new(heads.iter().map(String::as_str), profile.kernels.iter().map(row))
    };
    let optional = |share: Option<f64>| share.map_or(Cell::absent(), Cell::share);
    let resources = table(&[
        ("launches", "launches", &|kernel| Cell::count(kernel.launches)),
        ("time", "time_ns", &|kernel| Cell::time(kernel.time_ns)),
        ("registers", "registers", &|kernel| {
            kernel.registers.map_or(Cell::absent(), |count| Cell::count(count.into()))
        }),
        ("shared", "shared_bytes", &|kernel| Cell::bytes(kernel.shared_bytes.into())),
        ("occupancy", "occupancy", &|kernel| Cell::share(kernel.occupancy)),
        ("SMs in use", "sm_share", &|kernel| Cell::share(kernel.sm_share)),
        ("class", "class", &|kernel| Cell::text(kernel.class)),
    ]);
    let efficiencies = table(&[
        ("warp eff.", "warp_efficiency", &|kernel| Cell::share(kernel.warp_efficiency)),
        ("load eff.", "global_load_efficiency", &|kernel| optional(kernel.global_load_efficiency)),
        ("shared eff.", "shared_efficiency", &|kernel| optional(kernel.shared_efficiency)),
        ("read", "bytes_read", &|kernel| Cell::bytes(kernel.bytes_read)),
        ("written", "bytes_written", &|kernel| Cell::bytes(kernel.bytes_written)),
        ("bound by", "bound", &|kernel| Cell::text(kernel.bound)),
    ]);
    let used =
        |name: &String| profile.kernels.iter().any(|kernel| kernel.instructions.contains_key(name));
    let families: Vec<String> =
        warpguard_ir::Family::ALL.iter().map(ToString::to_string).filter(used).collect();
    let mix = |kernel: &KernelProfile| {
        let all: u64 = kernel.instructions.values().sum();
        let share = |count: &u64| *count as f64 / all as f64;
        let cell = |name| {
            kernel.instructions.get(name).map(share).map_or(Cell::absent(), |share| {
                Cell::number(share, format!("{:.0}%", 100.0 * share))
            })
        };
        [Cell::text(&kernel.name), Cell::count(all)]
            .into_iter()
            .chain(families.iter().map(cell))
            .collect()
    };
    let heads = ["kernel", "instructions"].into_iter().chain(families.iter().map(String::as_str));
    [resources, efficiencies, Table::new(heads, profile.kernels.iter().map(mix))]
}

/// The figures of the whole run, as names and values.
pub fn run(profile: &Profile) -> Vec<(String, String)> {
    let copy = |bytes, nanos| format!("{} for {}", units::time(nanos), units::bytes(bytes));
    let energy = |Energy { source, estimated, watts, joules, runs }: &Energy| {
        let about = if *estimated { "~" } else { "" };
        format!(
            "{about}{} at {about}{watts:.1} W, by {source} over {} runs",
            units::energy(*joules),
            units::count(*runs)
        )
    };
    [
        ("device time", units::time(profile.device_ns)),
        ("copies to the device", copy(profile.to_device_bytes, profile.to_device_ns)),
        ("copies to the host", copy(profile.to_host_bytes, profile.to_host_ns)),
        ("energy", profile.energy.as_ref().map_or("-".into(), energy)),
    ]
    .map(|(name, value)| (name.into(), value))
    .into()
}

/// A row for each kernel: its shares of the corruptions and the time, and its protection and cost.
pub fn plan(summary @ Summary { plan, model, .. }: &Summary) -> Table {
    let times: u64 = model.kernels.iter().map(|kernel| kernel.time_ns).sum();
    let share = |part: u64, whole: u64| Cell::share(part as f64 / whole.max(1) as f64);
    let row = |(entry, kernel): (&PlanEntry, &KernelCosts)| {
        let offer = kernel.offer_or_cheapest(entry.choice);
        let how = entry.choice.map_or("none".into(), |choice| choice.to_string());
        let cost = offer.map_or(Cell::absent(), |offer| share(offer.added_ns, model.device_ns));
        vec![
            Cell::text(&entry.name),
            if kernel.left_out { Cell::absent() } else { Cell::share(model.share(kernel.sdc)) },
            share(kernel.time_ns, times),
            cost,
            Cell::text(how),
        ]
    };
    let kernels = model.kernels.iter().filter(|kernel| !kernel.mangled.is_empty());
    Table::new(
        [summary.unit(), "corruptions", "time", "~cost", "protection"],
        plan.iter().zip(kernels).map(row),
    )
}

/// Times and energy of a run, without and with the plan.
pub fn overheads(Summary { timing, energy, profile, .. }: &Summary) -> Table {
    let row = |name: &str, both: Option<[f64; 2]>, show: &dyn Fn(f64) -> String| {
        let Some([plain, protected]) = both else {
            return vec![Cell::text(name), Cell::absent(), Cell::absent(), Cell::absent()];
        };
        let change = protected / plain - 1.0;
        let signed = Cell::number(
            change,
            format!("{}{}", if change > 0.0 { "+" } else { "" }, percent(change)),
        );
        let [plain, protected] = [plain, protected].map(|value| Cell::number(value, show(value)));
        vec![
            Cell::text(name),
            plain,
            protected,
            if change.is_finite() { signed } else { Cell::absent() },
        ]
    };
    let time = |name, both: [u64; 2], spreads: Option<[[u64; 2]; 2]>| {
        let mut cells =
            row(name, Some(both.map(|nanos| nanos as f64)), &|nanos| units::time(nanos as u64));
        for (cell, [low, high]) in cells[1..].iter_mut().zip(spreads.into_iter().flatten()) {
            cell.text += &format!(" ({} to {})", units::time(low), units::time(high));
        }
        cells
    };
    let energies = profile.energy.as_ref().zip(energy.as_ref()).map(<[_; 2]>::from);
    let about = if energy.as_ref().is_some_and(|energy| energy.estimated) { "~" } else { "" };
    let rows = [
        time("device time", timing.device_ns, timing.spread.map(|spread| spread.device_ns)),
        time(
            "copies to the device",
            timing.to_device_ns,
            timing.spread.map(|spread| spread.to_device_ns),
        ),
        time(
            "copies to the host",
            timing.to_host_ns,
            timing.spread.map(|spread| spread.to_host_ns),
        ),
        row(
            &format!("{about}power"),
            energies.map(|both| both.map(|energy| energy.watts)),
            &|watts| format!("{watts:.1} W"),
        ),
        row(
            &format!("{about}energy"),
            energies.map(|both| both.map(|energy| energy.joules)),
            &units::energy,
        ),
    ];
    Table::new(["for one run", "plain", "protected", "change"], rows)
}
