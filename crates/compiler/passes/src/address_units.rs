//! Addresses in units of 256 bytes, so that a kernel can tell in 32 bits which buffer an access lies in.

use warpguard_device::ALIGN;
use warpguard_device::layout::{BASE, END};
use warpguard_ir::{Builder, Reg, op};

/// No two buffers share a unit, and 32 bits count all units of the arena.
pub const UNIT_BITS: u32 = 8;
const _: () = assert!(ALIGN >= 1 << UNIT_BITS && END - BASE <= 1 << (32 + UNIT_BITS));

/// Adds the code that computes the unit of an address.
pub fn unit(code: &mut Builder, address: Reg) -> Reg {
    let shifted = code.compute(op!(Shr.U64, address, UNIT_BITS));
    code.compute(op!(Cvt.U32.U64, shifted))
}
