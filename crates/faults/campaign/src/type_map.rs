//! The host's part in keeping the type map, which has the element type of each two bytes of memory.
//! Kernels in the sandbox note the types of their own stores.

use std::ops::Range;
use warpguard_device::layout::{GRANULE, type_byte};
use warpguard_device::{Backing, Device};
use warpguard_error::Result;
use warpguard_recording::Op;

/// Maps the part of the type map that describes `extent`.
pub fn map(device: &dyn Device, extent: &Range<u64>) -> Result<()> {
    let range = type_byte(extent.start) / GRANULE * GRANULE
        ..type_byte(extent.end).next_multiple_of(GRANULE);
    Ok(device.map(range, Backing::Device)?)
}

/// Updates the type map for the host's change. A copy on the device carries its types along, and
/// whatever else the host writes has none.
pub fn follow(device: &dyn Device, op: &Op<&[u8]>) -> Result<()> {
    match (op, op.written()) {
        (&Op::Copy { to, from, len: len @ 1.. }, _) if (to | from | len) % 2 == 0 => {
            device.copy(type_byte(to), type_byte(from), len / 2)?;
        }
        (_, Some((address, len @ 1..))) => {
            device.fill(
                type_byte(address),
                type_byte(address + len - 1) - type_byte(address) + 1,
                0,
            )?;
        }
        _ => {}
    }
    Ok(())
}
