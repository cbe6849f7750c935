//! What a store to the arena leaves behind for the host: its page's mark, and its type.

use super::abi::Orders;
use super::emitter::Emitter;
use crate::build::{op, unless, when};
use warpguard_device::ElementType;
use warpguard_device::layout::{BASE, DIRTY_MAP, PAGE_BITS, TYPE_MAP};
use warpguard_ptx::{Guard, Instruction, Operand, Type};

impl Emitter<'_, '_> {
    /// `good` holds if the store is made. A generic store also has a predicate that says it is not
    /// to the arena.
    pub fn mark_store(
        &mut self,
        store: &Instruction,
        address: &str,
        good: Option<Guard>,
        not_global: Option<String>,
    ) {
        let guard = self.code.both(good, not_global.and_then(|elsewhere| unless(&elsewhere)));
        let page = self.map_entry(DIRTY_MAP, PAGE_BITS, address);
        self.code.guarded(guard.clone(), op!("st.global.u8", Operand::address(page, 0), 1));
        if !self.traced {
            return;
        }
        let wanted = self.flag(Orders::TYPES);
        let guard = self.code.both(guard, when(&wanted));
        let first = self.map_entry(TYPE_MAP, 1, address);
        let tags = store.ty().map_or(1, |ty| ty.bytes().div_ceil(2));
        let elements = self.stored.elements(store).into_iter().zip(self.stored.copied(store));
        for ((element, copied), index) in elements.zip(0..) {
            let tag = match element.and_then(element_type) {
                Some(ty) if copied && ty.is_float() => ty.tag() | ElementType::COPIED,
                known => known.map_or(ElementType::UNCLEAR, ElementType::tag),
            };
            let repeated = u64::from_le_bytes([tag; 8]) >> (64 - 8 * tags);
            let place = Operand::address(&first, i64::from(index * tags));
            self.code
                .guarded(guard.clone(), op!(format!("st.global.u{}", 8 * tags), place, repeated));
        }
    }

    /// The address of the byte that stands for `address`, in a map with one for each `2^bits`.
    fn map_entry(&mut self, map: u64, bits: u32, address: &str) -> String {
        let index = self.code.value(Type::B64, op!("shr.u64", address, bits));
        self.code.value(Type::B64, op!("add.s64", index, map - (BASE >> bits)))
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
