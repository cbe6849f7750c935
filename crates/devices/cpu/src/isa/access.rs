//! Decodes loads, stores, fences and hints. A vector becomes one access for each element.

use super::{Decoder, Result, SCALARS};
use crate::compile::Symbol;
use crate::exec::access::{load, store};
use crate::machine::PARAM_START;
use crate::program::{Access, Action, AddressSpace, Class, Slot, Uniform};
use warpguard_ptx::{Opcode, Operand, Type};

pub const SCOPES: &[&str] = &["cta", "cluster", "gpu", "sys"];

/// Modifiers that only steer caches.
#[rustfmt::skip]
const CACHE_HINTS: &[&str] = &[
    "nc", "ca", "cg", "cs", "lu", "wb", "wt",
    "L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last",
    "L1::no_allocate", "L2::evict_normal", "L2::evict_first", "L2::evict_last",
    "L2::evict_unchanged", "L2::64B", "L2::128B", "L2::256B",
];

/// An address operand.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Slot,
    pub offset: i32,
    pub space: AddressSpace,
}

impl Address {
    /// The packed [`Access`] for element `index` of `count`, each of type `ty`.
    pub fn access(self, ty: Type, index: usize, count: usize) -> i64 {
        let offset = self.offset + (index as u32 * ty.bytes()) as i32;
        let align = (ty.bytes() as usize * if index == 0 { count } else { 1 }) as u8;
        Access { offset, space: self.space, align }.pack()
    }
}

impl Decoder<'_> {
    /// Takes the state space, and the address in operand `index`. Its base register is copied if
    /// one of `results` would overwrite it.
    pub(super) fn address(&mut self, index: usize, results: &[Operand]) -> Result<Address> {
        let space = self.take(|modifier| match modifier {
            "global" | "const" => Some(AddressSpace::Global),
            "shared" | "shared::cta" | "shared::cluster" => Some(AddressSpace::Shared),
            "local" => Some(AddressSpace::Local),
            "param" | "param::entry" | "param::func" => Some(AddressSpace::Param),
            _ => None,
        });
        let operand = self.operand(index)?;
        let Operand::Address { base, offset } = operand else {
            return Err(format!("`{operand}` isn't supported as an address"));
        };
        let name = base.as_deref().unwrap_or_default();
        let (mut base, start, declared) = match self.symbol(name) {
            Some(Symbol::Shared(address)) => (Slot::ZERO, address, Some(AddressSpace::Shared)),
            Some(Symbol::KernelParam(at)) => {
                (Slot::ZERO, PARAM_START + at, Some(AddressSpace::Param))
            }
            Some(Symbol::Frame { offset, .. }) => (self.frame(), offset, Some(AddressSpace::Local)),
            None if name.is_empty() => {
                let base = self.constant(Class::Wide, *offset as u64);
                return Ok(Address {
                    base,
                    offset: 0,
                    space: space.unwrap_or(AddressSpace::Generic),
                });
            }
            None => match self.register(name)? {
                Some((slot, ty)) if ty.bits() >= 32 => (slot, 0, None),
                _ => return Err(format!("`{name}` is no address that is supported here")),
            },
        };
        let space = match (space, declared) {
            (Some(AddressSpace::Param), Some(AddressSpace::Local)) => AddressSpace::Local,
            (Some(space), Some(declared)) if space != declared => {
                return Err(format!("`{name}` lies in another state space"));
            }
            _ => space.or(declared).unwrap_or(AddressSpace::Generic),
        };
        let mut offset = offset.wrapping_add(start.into());
        if offset.unsigned_abs() >= 1 << 30 {
            let far = self.constant(base.class(), std::mem::take(&mut offset) as u64);
            base = self.sum([base, far]);
        } else if results.len() > 1 && results.iter().any(|r| r.as_name() == Some(name)) {
            base = self.duplicate(base);
        }
        Ok(Address { base, offset: offset as i32, space })
    }

    /// Takes the hints, and the cache policy that is operand `policy` if there is one.
    pub(super) fn cache_hints(&mut self, policy: usize) -> Result {
        while self.optional(CACHE_HINTS).is_some() {}
        if self.flag("L2::cache_hint") {
            self.operand(policy)?;
        }
        Ok(())
    }

    /// Notes that a read of `space` may be waiting for another thread's write.
    pub(super) fn mark_polling(&mut self, space: AddressSpace) {
        self.body.ordered |= matches!(space, AddressSpace::Global | AddressSpace::Generic);
        self.emit(Action::Poll, &[]);
    }

    pub(super) fn load(&mut self) -> Result {
        let (ty, count) = self.vector_type(SCALARS)?;
        let targets = self.elements(0, count)?;
        let address = self.address(1, &targets)?;
        self.cache_hints(2)?;
        self.optional(SCOPES);
        self.flag("mmio");
        if self
            .optional(&["weak", "volatile", "relaxed", "acquire", "cv"])
            .is_some_and(|m| m != "weak")
        {
            self.mark_polling(address.space);
        }
        // Loads extend narrow values themselves.
        let loaded = match ty.bits() {
            64 => ty,
            _ if ty.is_signed() => Type::S32,
            _ => Type::U32,
        };
        for (index, target) in targets.iter().enumerate() {
            let value = self.load_element(address, ty, index, count);
            self.assign(target, loaded, value)?;
        }
        Ok(())
    }

    pub(super) fn load_element(
        &mut self,
        at: Address,
        ty: Type,
        index: usize,
        count: usize,
    ) -> Slot {
        let access = at.access(ty, index, count);
        if let Some(offset) = self.kernel_param(at.base, Access::unpack(access), ty) {
            return self.pool.uniform(Class::of(ty), Uniform::Param { offset, ty });
        }
        macro_rules! from {
            ($address:ty) => {
                match (ty.bytes(), ty.is_signed()) {
                    (1, false) => load::<$address, u8>,
                    (1, true) => load::<$address, i8>,
                    (2, false) => load::<$address, u16>,
                    (2, true) => load::<$address, i16>,
                    (4, _) => load::<$address, u32>,
                    _ => load::<$address, u64>,
                }
            };
        }
        let handler = if at.base.class() == Class::Wide { from!(u64) } else { from!(u32) };
        self.produce_with(
            Action::Vector(handler(self.extensions)),
            Class::of(ty),
            &[at.base],
            access,
        )
    }

    /// The offset in the kernel's parameters, if this is a valid access to a fixed one.
    fn kernel_param(&self, base: Slot, access: Access, ty: Type) -> Option<u32> {
        let offset = u32::try_from(access.offset).ok()?.checked_sub(PARAM_START)?;
        let valid = offset + ty.bytes() <= self.symbols.param_bytes
            && offset.is_multiple_of(access.align.into());
        (base == Slot::ZERO && access.space == AddressSpace::Param && valid).then_some(offset)
    }

    pub(super) fn store(&mut self) -> Result {
        let (ty, count) = self.vector_type(SCALARS)?;
        let address = self.address(0, &[])?;
        self.cache_hints(2)?;
        self.optional(SCOPES);
        self.flag("mmio");
        self.optional(&["weak", "volatile", "relaxed", "release"]);
        for (index, source) in self.elements(1, count)?.iter().enumerate() {
            let value = self.value(source, ty)?;
            self.store_element(address, ty, value, address.access(ty, index, count));
        }
        Ok(())
    }

    pub(super) fn store_element(&mut self, at: Address, ty: Type, value: Slot, access: i64) {
        assert!(value.class() == Class::of(ty) && ty != Type::Pred);
        macro_rules! to {
            ($address:ty) => {
                match ty.bytes() {
                    1 => store::<$address, u8>,
                    2 => store::<$address, u16>,
                    4 => store::<$address, u32>,
                    _ => store::<$address, u64>,
                }
            };
        }
        let handler = if at.base.class() == Class::Wide { to!(u64) } else { to!(u32) };
        self.emit(Action::Vector(handler(self.extensions)), &[at.base, value]).immediate = access;
    }

    /// `fence` and `membar`. They order nothing here: a block runs on one host thread, and so does
    /// a whole kernel that has a fence of a wider scope.
    pub(super) fn fence(&mut self) -> Result {
        self.optional(&["sc", "acq_rel", "acquire", "release"]);
        let scope = self.required(&[SCOPES, &["gl"]].concat())?;
        self.mark_polling(if scope == "cta" { AddressSpace::Shared } else { AddressSpace::Global });
        Ok(())
    }

    /// Instructions that change no result, whatever their modifiers and operands.
    pub(super) fn hint(&mut self, opcode: Opcode) -> Result {
        self.modifiers.clear();
        self.operands_taken = self.instruction.operands.len();
        if opcode == Opcode::Createpolicy {
            let policy = self.constant(Class::Wide, 0);
            self.finish(Type::B64, policy)?;
        }
        Ok(())
    }
}
