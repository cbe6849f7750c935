//! Turns what the kernel reports about a case into an outcome, or into the resources that it needs
//! for another run.

use crate::outcome::{EXCERPT, Ending, Limits, Outcome};
use crate::{Error, Result, checks};
use warpguard_wasm::abi::{Header, RESULTS_FD, Stop, frames};
use warpguard_wasm::shadow::{DANGLING, State};
use warpguard_wasm::{Layout, MAX_MEMORY, Program, Room};

/// The factor by which a case's stack or heap grows when it has run out.
const GROWTH: u32 = 16;

/// What a run gives each case: its memory, and whether accesses go byte by byte, which allows
/// misaligned ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Resources {
    pub room: Room,
    pub bytewise: bool,
}

/// The result of one run of one case.
pub(super) struct Report {
    pub outcome: Outcome,
    /// The resources that this run had.
    pub resources: Resources,
    /// If the case must run again, the resources for that run.
    pub again: Option<Resources>,
    /// The room that the case's output takes, in bytes.
    pub output: usize,
    /// Whether the run had less room than that.
    pub is_cut: bool,
}

/// Limits a room to what the options allow.
pub(super) fn clamp(room: Room, limits: &Limits) -> Room {
    let fit = |size: u32, limit: u32| size.min(limit).next_multiple_of(16);
    Room {
        stack: fit(room.stack, limits.stack),
        heap: fit(room.heap, limits.heap),
        calls: fit(room.calls, limits.stack),
    }
}

pub(super) fn reports(
    slots: &[u8],
    stride: usize,
    resources: Resources,
    program: &Program,
    limits: &Limits,
) -> Result<Vec<Report>> {
    let report = |slot: &[u8]| {
        let header = Header::read(slot)
            .ok_or_else(|| Error::Target("the device has left a case out".into()))?;
        let is_endless = matches!(header.stop, Stop::Steps | Stop::Output);
        let output = (header.written as usize).min(if is_endless { EXCERPT } else { usize::MAX });
        let (ending, stored) = (ending(&header, program, limits), &slot[Header::SIZE..]);
        let mut outcome =
            Outcome { ending, stdout: Vec::new(), stderr: Vec::new(), results: Vec::new() };
        for (descriptor, data) in frames(&stored[..output.min(stored.len())]) {
            match descriptor {
                1 => outcome.stdout.extend_from_slice(data),
                RESULTS_FD => outcome.results.extend_from_slice(data),
                _ => outcome.stderr.extend_from_slice(data),
            }
        }
        let again = Some(next_resources(&header, resources, program, limits))
            .filter(|next| *next != resources);
        Ok(Report { outcome, resources, again, output, is_cut: output > stored.len() })
    };
    slots.chunks(stride).map(report).collect()
}

/// The resources for the next run of a case that has stopped in this way. They are unchanged if
/// more would not help.
fn next_resources(
    header: &Header,
    mut resources: Resources,
    program: &Program,
    limits: &Limits,
) -> Resources {
    let (layout, room) = (&program.layout, &mut resources.room);
    let grow = |size: u32| size.saturating_mul(GROWTH).max(64 << 10);
    match header.stop {
        Stop::Stack => {
            room.stack = if layout.fitted { grow(room.stack) } else { 0 };
            room.calls = if room.calls > 0 { grow(room.calls) } else { 0 };
        }
        Stop::Heap => {
            room.heap = grow(room.heap).max(header.detail.min(MAX_MEMORY).next_power_of_two())
        }
        // The address may only have been misaligned.
        Stop::Access => {
            let inside = (layout.readable.into()..layout.capacity(*room))
                .contains(&u64::from(header.detail));
            resources.bytewise |= inside && !header.detail.is_multiple_of(8);
        }
        _ => {}
    }
    Resources { room: clamp(resources.room, limits), ..resources }
}

fn ending(header: &Header, program: &Program, limits: &Limits) -> Ending {
    let function = match program.function_name(header.function) {
        "__main_argc_argv" | "__original_main" | "__main_void" | "warpguard_main" => "main",
        other => other,
    };
    match header.stop {
        Stop::Exit => Ending::Exited(header.detail as u8),
        Stop::Output => limits.too_much_output(),
        Stop::Steps => Ending::TimedOut(format!(
            "still in `{function}` after {} steps; if it does end, raise --max-steps",
            limits.steps
        )),
        _ => {
            let place = program.place(header.place).map(|place| format!(" ({place})"));
            Ending::Crashed(
                crash(header, function, &program.layout, limits) + &place.unwrap_or_default(),
            )
        }
    }
}

fn crash(header: &Header, function: &str, layout: &Layout, limits: &Limits) -> String {
    let address = header.detail;
    // The kernel cuts a large address down to 2 GiB before it adds an offset.
    let is_inexact =
        (1 << 31..(1 << 31) + layout.capacity(Room::default()) + 1).contains(&u64::from(address));
    let mismatched =
        function.strip_prefix("signature_mismatch:").or(function.strip_suffix("_bitcast_invalid"));
    let problem = match header.stop {
        Stop::Exit | Stop::Output | Stop::Steps => unreachable!("those are no crashes"),
        Stop::Heap => {
            return format!(
                "it needs a heap of more than {} bytes; raise --max-memory",
                limits.heap
            );
        }
        Stop::Unsupported if function.starts_with("path_") => {
            return "it uses a file, and a case has only its arguments and standard streams".into();
        }
        Stop::Unsupported => {
            return format!("it calls WASI's `{function}`, which a case doesn't have");
        }
        Stop::Unreachable if function == "abort" => return "abort".into(),
        Stop::Unreachable if let Some(callee) = mismatched => {
            return format!("it calls `{callee}` with other types than its definition has");
        }
        Stop::BadCall => {
            return "a call through a pointer that is null, or to no function of that type".into();
        }
        Stop::BadFree => {
            return "it frees a pointer that is free already, or never came from malloc".into();
        }
        Stop::Check => checks::message(header.detail).into(),
        Stop::Shadow => violation(State::of(header.detail)).into(),
        Stop::Access if layout.checked && address.abs_diff(DANGLING) < 1 << 16 => {
            violation(State::Returned).into()
        }
        Stop::Access if address < layout.readable => format!("a null access, at {address:#x}"),
        Stop::Access if address < layout.writable => {
            format!("a write to a constant, at {address:#x}")
        }
        Stop::Access if is_inexact => "an access far outside the case's memory".into(),
        Stop::Access => format!("an access outside the case's memory, at {address:#x}"),
        Stop::Stack if layout.fitted => {
            format!("stack overflow, past the {} bytes of --max-stack", limits.stack)
        }
        Stop::Stack => "stack overflow".into(),
        Stop::Unreachable => "a trap, or code that the compiler found to be undefined".into(),
        Stop::DivisionByZero => "division by zero".into(),
        Stop::DivisionOverflow => "the lowest integer divided by -1".into(),
        Stop::Conversion => "a float that no integer can hold".into(),
    };
    // A source line is more useful than the function, which may be the library's or one that the
    // code was inlined into.
    if header.place > 0 { problem } else { format!("{problem}, in `{function}`") }
}

fn violation(state: State) -> &'static str {
    match state {
        State::Unset => "a read of memory that was never set",
        State::Returned => {
            "a use of a variable after its function has returned, or of stack memory that was never set"
        }
        State::StackRedzone => "an overrun of a variable on the stack",
        State::HeapRedzone => "an overrun of a block on the heap",
        State::GlobalRedzone => "an overrun of a global variable or a constant",
        State::Freed => "a use of memory after it was freed",
        State::OutOfScope => "a use of a variable after the end of its block",
    }
}
