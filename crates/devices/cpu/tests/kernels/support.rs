//! Runs kernels whose one parameter points to a buffer of words.

use warpguard_cpu::CpuDevice;
use warpguard_device::layout::{FIRST_ALLOCATION, GRANULE, ORIGIN};
use warpguard_device::{Backing, Device, Dim3, KernelId, LaunchShape, Result};
use warpguard_passes::{Placement, initial_bytes, prepare, variables};

pub const BUFFER: u64 = FIRST_ALLOCATION;
pub const END: u64 = ORIGIN + 2 * GRANULE;

/// A device, and the PTX whose kernels a test runs on it.
pub struct Rig<D = CpuDevice> {
    pub device: D,
    ptx: String,
}

pub fn shape(blocks: u32, threads: u32) -> LaunchShape {
    LaunchShape::new(Dim3::new(blocks, 1, 1), Dim3::new(threads, 1, 1))
}

/// The PTX of a CUDA source in this folder.
pub fn cuda(name: &str, flags: &[&str]) -> String {
    let flags = [&["-arch=sm_90"], flags].concat();
    warpguard_testkit::ptx(format!("crates/devices/cpu/tests/kernels/{name}"), &flags)
}

impl Rig {
    pub fn new(ptx: &str) -> Rig {
        Rig::on(CpuDevice::new(1).unwrap(), ptx)
    }
}

impl<D: Device> Rig<D> {
    pub fn on(device: D, ptx: &str) -> Rig<D> {
        device.map(ORIGIN..END, Backing::Device).unwrap();
        Rig { device, ptx: ptx.into() }
    }

    /// Puts the module's variables below the buffer.
    pub fn compile(&self, kernel: &str) -> Result<KernelId> {
        let module = warpguard_ptx::parse(&self.ptx).unwrap();
        let mut placement = Placement::default();
        let mut next = ORIGIN;
        for variable in variables(&module) {
            placement.variables.insert(variable.name.clone(), next);
            next += variable.size().next_multiple_of(256);
        }
        for variable in variables(&module) {
            let bytes = initial_bytes(&module, variable, &placement).unwrap().unwrap_or_default();
            self.device.write(placement.variables[&variable.name], &bytes)?;
        }
        self.device.compile(&prepare(&module, kernel, &placement).unwrap().to_ptx(), kernel)
    }

    /// Gives what the kernel has made of `words`.
    pub fn try_run(&self, kernel: &str, shape: LaunchShape, words: &[u32]) -> Result<Vec<u32>> {
        let kernel = self.compile(kernel)?;
        let mut bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        self.device.write(BUFFER, &bytes)?;
        self.device.launch(kernel, &shape, &BUFFER.to_le_bytes())?;
        self.device.read(BUFFER, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
    }

    /// Runs the kernel on `len` zeros.
    pub fn run(&self, kernel: &str, shape: LaunchShape, len: usize) -> Vec<u32> {
        self.try_run(kernel, shape, &vec![0; len]).unwrap()
    }

    /// Checks that each thread of one block leaves `expected(thread)` in its word.
    #[track_caller]
    pub fn check(&self, kernel: &str, threads: u32, expected: impl Fn(u32) -> u32) {
        let expected: Vec<u32> = (0..threads).map(expected).collect();
        assert_eq!(self.run(kernel, shape(1, threads), expected.len()), expected, "{kernel}");
    }
}

/// The lines before the body in a module that [`wrap`] makes.
pub const HEAD_LINES: usize = 6;

/// A kernel `k` around `body`, after the module's other `items`. `%t` is the thread's index, and
/// `%out` the buffer. Unless the thread exits, `%r` goes into its word at the end.
pub fn wrap(items: &str, body: &str) -> String {
    format!(
        ".version 8.2\n.target sm_90\n.address_size 64\n\
         {items} .entry k(.param .u64 out) {{\n\
         .reg .pred %p, %q; .reg .b32 %t, %r, %a, %b, %c; .reg .b64 %out, %x, %y;\n\
         ld.param.u64 %out, [out]; mov.u32 %t, %tid.x;\n\
         {body}\n\
         mad.wide.u32 %out, %t, 4, %out; st.global.u32 [%out], %r; ret;\n}}"
    )
}

/// Checks a body that is valid PTX, as [`Rig::check`] does.
#[track_caller]
pub fn check(items: &str, body: &str, threads: u32, expected: impl Fn(u32) -> u32) {
    let ptx = wrap(items, body);
    warpguard_testkit::assemble(&ptx, "sm_90").unwrap();
    Rig::new(&ptx).check("k", threads, expected);
}
