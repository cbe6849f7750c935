//! What a program hands over as a module: a fat binary, a cubin or PTX text.
//!
//! Programs load far more modules than they use. So loading only copies the entries that may be
//! needed, still compressed. All else waits until a kernel is launched or a variable looked up.

mod choice;
mod cubin;
pub mod elf;
pub mod fatbin;
mod linked;
pub mod native;

pub use linked::is_linking;
pub(crate) use linked::stop_linking;

use choice::Candidates;
use native::{NativeCode, Symbols};
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use warpguard_passes::AssemblerOptions;
use warpguard_ptx::Module;

/// The magic number of the structure in which nvcc wraps a pointer to a fat binary.
const WRAPPER: [u8; 4] = 0x4662_43B1_u32.to_le_bytes();
/// The version of a wrapper around code that the device linker made.
const LINKED: u64 = 2;

pub const NO_PTX: &str = "it has no PTX; if it is your code, embed some: `-arch=sm_XX` does, and \
                          so does `-gencode arch=compute_XX,code=compute_XX`";
pub const HIDDEN: &str = "WARPGUARD_BLACK_BOX hides its PTX";
const BARE_CUBIN: &str = "it was loaded as a cubin that holds no PTX, or only a part; load PTX or a \
                          fat binary, or assemble it with `-lineinfo`. For CuPy, set \
                          CUPY_COMPILE_WITH_PTX=1. For JAX, add --xla_gpu_generate_line_info to \
                          XLA_FLAGS";
const DAMAGED: &str = "its module is damaged or of an unknown kind; build it again with nvcc";

/// What PTX a device takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Target {
    pub architecture: u32,
    /// The CUDA version of a GPU's driver, such as 13000, or `None` for a device that tries any
    /// PTX. If nothing fits such a device, it chooses as the oldest GPU for which there is PTX
    /// would.
    pub driver: Option<u32>,
}

impl Target {
    /// Whether the driver accepts PTX of this ISA version. CUDA 12.x has PTX 8.x and 13.x has 9.x,
    /// apart from three releases that added no version.
    fn takes_isa(self, (major, minor): (u32, u32)) -> bool {
        let needs = match (major + 4, minor) {
            (12, 6) => (12, 7),
            (12, 7..) => (12, minor + 1),
            other => other,
        };
        self.driver.is_none_or(|driver| needs <= (driver / 1000, driver % 1000 / 10))
    }
}

/// One module as the program has loaded it. Its PTX is found and parsed at the first use.
pub struct Image {
    id: u64,
    target: Target,
    source: Source,
    jit_options: String,
    parsed: OnceLock<Result<Ptx, String>>,
    native: NativeCode,
    symbols: OnceLock<Option<Symbols>>,
    /// If this accepts the name of any kernel in the image, the image is treated as having no PTX.
    hides: Option<fn(&str) -> bool>,
    is_hidden: OnceLock<bool>,
}

enum Source {
    FatBinary(Candidates),
    Text(String),
    Cubin(Vec<u8>),
    /// A linked cubin that holds the PTX of its inputs.
    LinkedCubin(Vec<u8>),
    Linked(linked::Inputs),
    /// Why there is no PTX.
    Missing(String),
}

/// The PTX of one compilation, and the options that it was or would be assembled with.
type Unit = (String, AssemblerOptions);

/// An image's PTX. The options of its build are [written into it](AssemblerOptions::apply).
pub struct Ptx {
    pub text: String,
    pub module: Module,
}

/// The little-endian number of `len` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, len: usize) -> Option<u64> {
    let bytes = bytes.get(offset..)?.get(..len)?;
    Some(bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

impl Image {
    pub fn new(bytes: &[u8], target: Target) -> Image {
        let source = if bytes.starts_with(&fatbin::MAGIC) {
            let entries = fatbin::entries(bytes).ok_or_else(|| DAMAGED.to_owned());
            let candidates = entries.and_then(|all| Candidates::of(all, target));
            candidates.map_or_else(Source::Missing, Source::FatBinary)
        } else if !bytes.starts_with(elf::MAGIC) {
            Source::Text(String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned())
        } else if cubin::holds_inputs(bytes) {
            Source::LinkedCubin(bytes.to_vec())
        } else if cubin::may_have_ptx(bytes) {
            Source::Cubin(bytes.to_vec())
        } else {
            Source::Missing(BARE_CUBIN.into())
        };
        Image { native: NativeCode::of(bytes, target), ..Image::with(source, target) }
    }

    /// An image with no PTX, for this reason.
    pub fn missing(reason: &str, target: Target) -> Image {
        Image::with(Source::Missing(reason.to_owned()), target)
    }

    /// Reads an image from memory, where only its own header tells its length.
    ///
    /// # Safety
    /// `start` must point to a whole image, or to nvcc's wrapper around one.
    pub unsafe fn at(start: *const u8, target: Target) -> Image {
        // SAFETY: each kind of image is at least as long as its header, and as long as that says.
        // Text may be shorter than a magic number, so that is compared a byte at a time.
        unsafe {
            let bytes = |len: u64| std::slice::from_raw_parts(start, len as usize);
            let is = |magic: &[u8; 4]| (0..4).all(|at| *start.add(at) == magic[at]);
            let len = if is(&WRAPPER) {
                return match (field(bytes(16), 4, 4), field(bytes(16), 8, 8)) {
                    (Some(LINKED), _) => Image::linked_at(start.cast(), target),
                    (_, Some(data @ 1..)) => Image::at(data as *const u8, target),
                    _ => Image::missing(DAMAGED, target),
                };
            } else if is(&fatbin::MAGIC) {
                fatbin::size(bytes(fatbin::HEADER as u64))
            } else if is(elf::MAGIC) {
                elf::tables_end(bytes(elf::HEADER as u64))
            } else {
                Some(CStr::from_ptr(start.cast()).count_bytes() as u64)
            };
            match len.filter(|&len| len < isize::MAX as u64) {
                Some(len) => Image::new(bytes(len), target),
                None => Image::missing(DAMAGED, target),
            }
        }
    }

    fn with(source: Source, target: Target) -> Image {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let (jit_options, parsed, symbols, hides, is_hidden) = Default::default();
        let native = NativeCode::Unknown;
        Image { id, target, source, jit_options, parsed, native, symbols, hides, is_hidden }
    }

    /// Adds the options that the program gave to the driver's compiler, as flags of `ptxas`.
    pub fn with_jit_options(self, jit_options: String) -> Image {
        Image { jit_options, parsed: OnceLock::new(), ..self }
    }

    /// A number that no other image of this process has.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// Its PTX, or why there is none that the device can run, with the remedy.
    pub fn ptx(&self) -> Result<&Ptx, &str> {
        let ptx = self.ptx_even_if_hidden()?;
        let mut kernels = ptx.module.definitions().filter(|function| function.is_kernel);
        let find = || self.hides.is_some_and(|hides| kernels.any(|kernel| hides(&kernel.name)));
        if *self.is_hidden.get_or_init(find) { Err(HIDDEN) } else { Ok(ptx) }
    }

    /// Treats the image as having no PTX if `hides` accepts the name of any of its kernels.
    pub fn hidden_by(self, hides: fn(&str) -> bool) -> Image {
        Image { hides: Some(hides), ..self }
    }

    /// The code that the device runs if the image is left as it is: a cubin, or PTX text. `None` if
    /// that is not known.
    pub fn native_code(&self) -> Option<Vec<u8>> {
        match self.target.driver {
            Some(_) => self.native.unpack(),
            None => Some(self.ptx_even_if_hidden().ok()?.text.clone().into_bytes()),
        }
    }

    /// The symbols of the [native code](Self::native_code).
    pub fn symbols(&self) -> Option<&Symbols> {
        self.symbols.get_or_init(|| Symbols::of(&self.native_code()?)).as_ref()
    }

    /// As [`ptx`](Self::ptx), for the CPU device, which runs hidden PTX as if it were machine code.
    pub fn ptx_even_if_hidden(&self) -> Result<&Ptx, &str> {
        if self.source.is_linked() && !is_linking() {
            return Err(linked::NOT_LINKING);
        }
        self.parsed.get_or_init(|| self.parse()).as_ref().map_err(String::as_str)
    }

    fn parse(&self) -> Result<Ptx, String> {
        let mut units = self.source.units(&self.jit_options)?;
        let is_linked = self.source.is_linked();
        let ptx = if is_linked { linked::link(units) } else { read_ptx(units.remove(0)) }?;
        if !self.target.takes_isa(ptx.module.version) {
            return Err(isa_too_new(ptx.module.version));
        }
        Ok(ptx)
    }
}

impl Source {
    fn is_linked(&self) -> bool {
        matches!(self, Source::Linked(_) | Source::LinkedCubin(_))
    }

    /// Its PTX, which is one unit unless it is linked.
    fn units(&self, jit_options: &str) -> Result<Vec<Unit>, String> {
        let unit = match self {
            Source::FatBinary(candidates) => candidates.unpack(jit_options)?,
            Source::Text(text) => (text.clone(), AssemblerOptions::parse(jit_options)),
            Source::Cubin(cubin) => {
                let (text, options) = cubin::source(cubin).ok_or(BARE_CUBIN)?;
                (text, AssemblerOptions::parse(&options))
            }
            Source::LinkedCubin(cubin) => return Ok(cubin::inputs(cubin).ok_or(BARE_CUBIN)?),
            Source::Linked(inputs) => return inputs.units(jit_options),
            Source::Missing(reason) => return Err(reason.clone()),
        };
        Ok(vec![unit])
    }
}

fn read_ptx((mut text, options): Unit) -> Result<Ptx, String> {
    if !text.contains(".version") {
        return Err(DAMAGED.into());
    }
    let module = options
        .apply(&mut text)
        .map_err(|error| format!("warpguard can't read its PTX ({error}); please report this"))?;
    Ok(Ptx { text, module })
}

fn isa_too_new((major, minor): (u32, u32)) -> String {
    format!(
        "its PTX is of ISA version {major}.{minor}, too new for this driver; upgrade the driver, \
         or build with an older toolkit"
    )
}
