//! Makes each store to the arena leave two marks for the host.
//!
//! - The *dirty map* has a byte for each page, which a store sets. The host then needs to hash or
//!   restore only those pages.
//! - The *type map* has a one-byte *tag* for each two bytes of memory, which says what type was
//!   last stored there. The host needs it to compare results as numbers. It is written only under
//!   [`KernelParams::TYPES`].

use super::{Emitter, KernelParams};
use warpguard_device::ElementType;
use warpguard_device::layout::{BASE, DIRTY_MAP, PAGE_BITS, TYPE_MAP};
use warpguard_ir::{Instruction, Predicate, Reg, Type, at, op, unless, when};

impl Emitter<'_> {
    /// Emits the marks of one store. `is_made` holds where the store is really made. A store to a
    /// generic address also has a register that says whether it is `outside_arena`.
    pub(super) fn mark_store(
        &mut self,
        store: &Instruction,
        address: Reg,
        is_made: Predicate,
        outside_arena: Option<Reg>,
    ) {
        let to_arena = self.code.both(is_made, outside_arena.map(unless));
        let page = self.map_entry(DIRTY_MAP, PAGE_BITS, address);
        self.code.push_if(to_arena, op!(St.Global.U8, at(page, 0), 1));
        if !self.is_traced {
            return;
        }
        let wanted = self.flag(KernelParams::TYPES);
        let to_arena = self.code.both(to_arena, when(wanted));
        let first = self.map_entry(TYPE_MAP, 1, address);
        let tags = store.ty().map_or(1, |ty| ty.bytes().div_ceil(2));
        let elements =
            self.stored_types.elements(store).into_iter().zip(self.stored_types.copied(store));
        for ((element, copied), index) in elements.zip(0..) {
            let tag = match element.and_then(element_type) {
                Some(ty) if copied && ty.is_float() => ty.tag() | ElementType::COPIED,
                known => known.map_or(ElementType::UNCLEAR, ElementType::tag),
            };
            let repeated = u64::from_le_bytes([tag; 8]) >> (64 - 8 * tags);
            let place = at(first, i64::from(index * tags));
            self.code.push_if(to_arena, op!(St.Global[Type::unsigned(8 * tags)], place, repeated));
        }
    }

    /// The address of the byte that stands for `address`, in a map with one for each `2^bits`.
    fn map_entry(&mut self, map: u64, bits: u32, address: Reg) -> Reg {
        let index = self.code.compute(op!(Shr.U64, address, bits));
        self.code.compute(op!(Add.S64, index, map - (BASE >> bits)))
    }
}

/// The type of a buffer to which values of this type are stored.
pub fn element_type(ty: Type) -> Option<ElementType> {
    Some(match ty {
        Type::F16 => ElementType::F16,
        Type::BF16 => ElementType::Bf16,
        Type::F32 => ElementType::F32,
        Type::F64 => ElementType::F64,
        Type::S8 => ElementType::I8,
        Type::S16 => ElementType::I16,
        Type::S32 => ElementType::I32,
        Type::S64 => ElementType::I64,
        _ => return None,
    })
}
