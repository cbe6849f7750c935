//! Decodes reads of special registers, such as `%tid.x`.

use super::{Decoder, Result};
use crate::machine::{LANES, RESERVED_SCRATCH, SM_COUNT, WARPS_PER_SM};
use crate::program::{Action, Class, Slot, Special, Uniform};
use warpguard_ptx::Type;

impl Decoder<'_> {
    pub(super) fn special(&mut self, name: &str) -> Result<Slot> {
        let unknown = || format!("`{name}` is no register or variable that is supported here");
        let (base, axis) = match name.split_once('.') {
            None => (name, None),
            Some((base, axis)) => {
                let axis = ["x", "y", "z"].iter().position(|name| *name == axis);
                (base, Some(axis.ok_or_else(unknown)? as u8))
            }
        };
        Ok(match (base, axis) {
            ("%tid", Some(axis)) => self.varying(Special::Thread(axis)),
            // Without a cluster launch, each block is a cluster of its own.
            ("%ctaid" | "%clusterid", Some(axis)) => self.varying(Special::Block(axis)),
            ("%nctaid" | "%nclusterid", Some(axis)) => self.uniform(Uniform::GridSize(axis)),
            ("%ntid", Some(axis)) => self.uniform(Uniform::BlockSize(axis)),
            ("%cluster_ctaid", Some(_)) | ("%cluster_ctarank", None) => Slot::ZERO,
            ("%cluster_nctaid", Some(_)) | ("%cluster_nctarank", None) => self.word_of(1),
            ("%is_explicit_cluster", None) => self.constant(Class::Pred, 0),
            ("%warpid", None) => self.varying(Special::Warp),
            ("%smid", None) => self.varying(Special::Sm),
            ("%nwarpid", None) => self.word_of(WARPS_PER_SM),
            ("%nsmid", None) => self.word_of(SM_COUNT),
            ("WARP_SZ", None) => self.word_of(LANES as u32),
            ("%laneid", None) => self.by_lane(u32::trailing_zeros),
            ("%lanemask_eq", None) => self.by_lane(|bit| bit),
            ("%lanemask_lt", None) => self.by_lane(|bit| bit - 1),
            ("%lanemask_le", None) => self.by_lane(|bit| bit | (bit - 1)),
            ("%lanemask_ge", None) => self.by_lane(|bit| !(bit - 1)),
            ("%lanemask_gt", None) => self.by_lane(|bit| !(bit | (bit - 1))),
            ("%dynamic_smem_size", None) => self.uniform(Uniform::DynamicShared),
            ("%total_smem_size" | "%aggr_smem_size", None) => self.uniform(Uniform::TotalShared),
            ("%reserved_smem_offset_1", None) => {
                self.body.uses_reserved = true;
                self.word_of(RESERVED_SCRATCH)
            }
            ("%envreg1", None) => self.uniform(Uniform::Workspace { shift: 32 }),
            ("%envreg2", None) => self.uniform(Uniform::Workspace { shift: 0 }),
            ("%gridid", None) => self.constant(Class::Wide, 1),
            ("%clock64", None) => self.wide(Special::Clock),
            ("%globaltimer", None) => self.wide(Special::Timer),
            ("%clock", None) => self.varying(Special::Clock),
            ("%globaltimer_lo", None) => self.varying(Special::Timer),
            ("%clock_hi", None) => self.upper_half(Special::Clock),
            ("%globaltimer_hi", None) => self.upper_half(Special::Timer),
            _ => return Err(unknown()),
        })
    }

    pub(super) fn active_mask(&mut self) -> Result {
        let ty = self.ty(&[Type::B32])?;
        let mask = self.varying(Special::ActiveMask);
        self.finish(ty, mask)
    }

    pub(super) fn word_of(&mut self, value: u32) -> Slot {
        self.constant(Class::Word, value.into())
    }

    fn wide(&mut self, special: Special) -> Slot {
        self.produce(Action::Special(special), Class::Wide, &[])
    }

    fn upper_half(&mut self, special: Special) -> Slot {
        let whole = self.wide(special);
        self.map1(whole, |x: u64| (x >> 32) as u32)
    }

    fn varying(&mut self, special: Special) -> Slot {
        self.produce(Action::Special(special), Class::Word, &[])
    }

    fn uniform(&mut self, uniform: Uniform) -> Slot {
        self.pool.uniform(Class::Word, uniform)
    }

    /// A function of the lane's bit in a mask.
    fn by_lane(&mut self, f: fn(u32) -> u32) -> Slot {
        self.pool.lanes(std::array::from_fn(|lane| f(1 << lane)))
    }
}
