//! A kernel of the program: its parameters, and whether warpguard can cover it.

use crate::Runtime;
use crate::image::{Image, NO_PTX};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use warpguard_ir::analysis::{Root, Scheduling, loaded_parameters};
use warpguard_passes::instrument::{check_sandboxable, check_wgmma_injection};
use warpguard_passes::{Placement, Prepared, Refusal};
use warpguard_ptx::analysis::Layout;
use warpguard_ptx::{Function, Module};

/// A number outside this range is no address of the host's or of the driver's.
const ADDRESSES: Range<u64> = 1 << 32..1 << 57;

pub struct Kernel {
    pub image: Arc<Image>,
    /// The mangled name.
    pub name: String,
    /// A number that no other kernel of this process has.
    pub(crate) id: u64,
    signature: OnceLock<Option<Signature>>,
    /// The signature as the driver reports it, for a kernel that has no PTX.
    reported: OnceLock<Signature>,
    polls: OnceLock<bool>,
    /// The places in its parameters from which it may load addresses; `None` if it can't be
    /// analysed.
    roots: OnceLock<Option<Vec<Root>>>,
    /// The bytes of its parameters that it loads directly.
    loaded: OnceLock<Option<Vec<Range<usize>>>>,
}

/// Where each parameter lies in a launch's packed parameters.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Signature {
    /// Offsets and sizes, in order.
    pub params: Vec<(usize, usize)>,
}

impl Signature {
    fn of(function: &Function) -> Signature {
        let offsets = Layout::of(&function.params).offsets.into_iter().map(|at| at as usize);
        Signature {
            params: offsets.zip(function.params.iter().map(|p| p.size() as usize)).collect(),
        }
    }

    pub fn size(&self) -> usize {
        self.params.last().map_or(0, |(offset, size)| offset + size)
    }

    /// Packs the parameters, with zeros between them, so that equal launches have equal bytes.
    /// `source` is given each one's index.
    ///
    /// # Safety
    /// `source` must give the address of that parameter's bytes.
    pub unsafe fn pack(&self, source: impl Fn(usize) -> *const u8) -> Vec<u8> {
        let mut packed = vec![0; self.size()];
        for (index, &(offset, size)) in self.params.iter().enumerate() {
            // SAFETY: the caller vouches for the source.
            let bytes = unsafe { std::slice::from_raw_parts(source(index), size) };
            packed[offset..offset + size].copy_from_slice(bytes);
        }
        packed
    }
}

impl Kernel {
    pub fn new(image: Arc<Image>, name: String) -> Kernel {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let (signature, reported, polls, roots, loaded) = Default::default();
        Kernel { image, name, id, signature, reported, polls, roots, loaded }
    }

    /// Its module and its definition, or why there is no PTX of it.
    pub fn definition(&self) -> Result<(&Module, &Function), &str> {
        let module = &self.image.ptx()?.module;
        Ok((module, module.function(&self.name).filter(|f| f.is_kernel).ok_or(NO_PTX)?))
    }

    /// As [`definition`](Self::definition), for the CPU device, which also runs hidden PTX.
    pub fn definition_even_if_hidden(&self) -> Result<(&Module, &Function), &str> {
        let module = &self.image.ptx_even_if_hidden()?.module;
        Ok((module, module.function(&self.name).filter(|f| f.is_kernel).ok_or(NO_PTX)?))
    }

    /// The layout of its parameters, or `None` if it has no PTX and the driver has not been asked.
    pub fn signature(&self) -> Option<&Signature> {
        let of_ptx = || Some(Signature::of(self.definition_even_if_hidden().ok()?.1));
        self.signature.get_or_init(of_ptx).as_ref().or(self.reported.get())
    }

    /// As [`signature`](Self::signature), but without PTX `ask` is called, once.
    pub fn signature_or(&self, ask: impl FnOnce() -> Signature) -> &Signature {
        self.signature().unwrap_or_else(|| self.reported.get_or_init(ask))
    }

    /// Whether it may wait for a value that something else writes. Without PTX, any kernel may.
    pub fn may_poll(&self) -> bool {
        *self.polls.get_or_init(|| {
            let lower = |(module, _)| warpguard_ir::lower(module, &self.name).ok();
            self.definition().ok().and_then(lower).is_none_or(|code| Scheduling::of(&code).polls)
        })
    }

    /// Whether its code may load this word from its parameters and use it as an address.
    pub(crate) fn may_use_as_address(&self, params: &[u8], word: u64) -> bool {
        let Ok((module, _)) = self.definition() else {
            // Inside a structure it may well be padding.
            let mut all = self.signature().into_iter().flat_map(|signature| &signature.params);
            return all.any(|&(at, size)| params[at..at + size] == word.to_le_bytes());
        };
        let roots = self.roots.get_or_init(|| {
            let lowered = warpguard_ir::lower(module, &self.name).ok()?;
            Some(Root::all(lowered.kernels().next()?, |_| false))
        });
        roots.as_ref().is_none_or(|roots| roots.iter().any(|root| root.value(params) == word))
    }

    /// The parameters, with zeros for all that may differ between two runs of one program: bytes
    /// that may be padding, and words that may be addresses outside the arena. Empty without PTX,
    /// since nothing then tells a value from padding.
    pub fn stable_params(&self, params: &[u8]) -> Vec<u8> {
        let loaded = self.loaded.get_or_init(|| {
            let lowered = warpguard_ir::lower(self.definition().ok()?.0, &self.name).ok()?;
            Some(loaded_parameters(lowered.kernels().next()?))
        });
        let Some((loaded, signature)) = loaded.as_ref().zip(self.signature()) else {
            return Vec::new();
        };
        let mut stable = vec![0; params.len()];
        for range in loaded.iter().filter(|range| range.end <= params.len()) {
            stable[range.clone()].copy_from_slice(&params[range.clone()]);
        }
        for &(offset, size) in &signature.params {
            let param = stable.get_mut(offset..offset + size).unwrap_or_default();
            for bytes in param.as_chunks_mut().0 {
                let word = u64::from_le_bytes(*bytes);
                if ADDRESSES.contains(&word) && !Runtime::is_ours(word) {
                    *bytes = [0; 8];
                }
            }
        }
        stable
    }

    /// Why no launch of this kernel can be covered, or `None` if launches can be. This needs no
    /// device.
    pub fn uncovered(&self) -> Option<String> {
        let module = match self.definition() {
            Ok((module, _)) => module,
            Err(reason) => return Some(reason.to_owned()),
        };
        let anywhere = warpguard_device::layout::FIRST_ALLOCATION;
        let names = warpguard_passes::variables(module).map(|variable| variable.name.clone());
        let names = names.chain([warpguard_passes::texture_table::TABLE.to_owned()]);
        let placement = Placement { module: 0, variables: names.map(|n| (n, anywhere)).collect() };
        let check = || {
            for variable in warpguard_passes::variables(module) {
                warpguard_passes::initial_bytes(module, variable, &placement)?;
            }
            warpguard_passes::prepare(module, &self.name, &placement)
        };
        check().map_or_else(|refusal| Some(refused(&refusal)), |prepared| uncovered(&prepared))
    }
}

/// Why a prepared kernel can't be sandboxed, or `None` if it can.
pub(crate) fn uncovered(prepared: &Prepared) -> Option<String> {
    let refusal = check_sandboxable(prepared).err()?;
    if !warpguard_passes::injection::uses_wgmma(prepared) {
        return Some(refused(&refusal));
    }
    Some(match check_wgmma_injection(prepared) {
        Ok(()) => "it uses wgmma, so it can't be rewritten, and term faults don't reach it; \
                   `inject --group accumulator` puts faults in its accumulators"
            .into(),
        Err(refusal) => format!("it uses wgmma, and {}", refused(&refusal)),
    })
}

/// A pass's refusal as a reason for the user, with its remedy.
pub(crate) fn refused(refusal: &Refusal) -> String {
    format!("{refusal}; only a version of the kernel without that can be covered")
}
