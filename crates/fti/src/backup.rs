//! The C functions of `cuda_backup.h`.
//!
//! Such a program declares no state of its host, which may depend on what earlier kernels gave it. So a restart
//! runs those again, and takes from the checkpoint only the launch that it was saved in.

use crate::api::lock;
use crate::arguments::Arguments;
use crate::memory::{Region, allocation_id, is_cuda_s};
use crate::slices::{Progress, Slice, Slices, Step};
use crate::{REFUSED, say, turn};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::ffi::{c_int, c_void};
use std::hash::Hasher;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;
use twox_hash::XxHash3_64;
use warpguard_checkpoint::{CHUNK, Error, Folder, Image, Result, Store};

/// The field names are the stored format.
#[derive(Serialize, Deserialize)]
struct State {
    /// A hash of the program's arguments, the launch's numbers, and the allocations as it began.
    input: u64,
    /// A checkpoint that lacks it is resumed without this check.
    #[serde(default)]
    layout: Option<Layout>,
    progress: Progress,
}

/// A launch's shape, and the saved allocation and offset of each of its pointers.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Layout {
    shape: [u32; 6],
    pointers: Vec<Option<(i64, u64)>>,
}

struct Saver {
    folder: Folder,
    store: Store,
    /// In seconds.
    quantum: f64,
    every: f64,
    saved: Instant,
    pending: Option<(Image, State)>,
}

struct Allocation {
    region: Region,
    /// What the driver called it when it was new.
    driver_id: Option<u64>,
}

#[derive(Default)]
struct Backup {
    /// By the order of their allocation.
    tracked: BTreeMap<i64, Allocation>,
    allocations: i64,
    launches: i64,
    slices: Slices,
    saver: Option<Saver>,
    launch: Launch,
    /// Each warning is given once for a line.
    warned: HashSet<(c_int, &'static str)>,
}

#[derive(Default)]
struct Launch {
    numbers: Vec<u8>,
    layout: Layout,
    may_save: bool,
    /// Only one that takes several slices needs it.
    input: Option<u64>,
}

static BACKUP: Mutex<Option<Backup>> = Mutex::new(None);

fn with<T>(work: impl FnOnce(&mut Backup) -> Result<T>) -> T {
    let outcome = work(lock(&BACKUP).get_or_insert_default());
    outcome.unwrap_or_else(|error| {
        say(format!("error: {error}. Any checkpoint in BACKUP_DIR is kept"));
        std::process::exit(REFUSED)
    })
}

fn of_another_run() -> Error {
    Error("the checkpoint is of other arguments or data; use another folder".into())
}

fn seconds(name: &str, default: f64) -> Result<f64> {
    let value =
        std::env::var_os(name).map_or(Some(default), |own| own.to_str()?.trim().parse().ok());
    value
        .filter(|own| *own >= 0.0)
        .ok_or_else(|| Error(format!("{name} must be seconds, such as 0.5")))
}

unsafe extern "C" {
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// The next run after one that ends well starts afresh. A forked process has no say in that.
extern "C" fn ended(code: c_int, process: *mut c_void) {
    if code != 0 || process as u32 != std::process::id() {
        return;
    }
    match lock(&BACKUP).as_mut().and_then(|own| own.saver.take()) {
        Some(Saver { pending: None, folder, .. }) => folder.clear(),
        Some(_) => say(
            "the program never came to the launch that BACKUP_DIR holds a checkpoint of, which is kept",
        ),
        None => {}
    }
}

impl Backup {
    fn input(&self) -> Result<u64> {
        let (mut hasher, mut buffer) = (XxHash3_64::new(), vec![0; CHUNK]);
        std::env::args_os()
            .skip(1)
            .for_each(|own| hasher.write(&[own.as_encoded_bytes(), &[0]].concat()));
        hasher.write(&self.launch.numbers);
        for Allocation { region, .. } in self.tracked.values() {
            hasher.write(&region.len.to_le_bytes());
            region.read(|fetch| {
                (0..region.len).step_by(CHUNK).try_for_each(|at| {
                    let part = &mut buffer[..CHUNK.min((region.len - at) as usize)];
                    fetch(at, part).map(|()| hasher.write(part))
                })
            })?;
        }
        Ok(hasher.finish())
    }

    fn start(path: PathBuf) -> Result<Saver> {
        let quantum = seconds("BACKUP_QUANTUM", 1.0)?;
        let every = seconds("BACKUP_EVERY", quantum)?;
        let folder = Folder::claim(&path)?;
        let mut store = Store::alone(&folder.path);
        let open = |image: Image| {
            State::deserialize(image.state())
                .map(|state| (image, state))
                .map_err(|_| of_another_run())
        };
        let pending = store
            .recover(|own| say(own))?
            .map(|own| store.open(&own).and_then(open))
            .transpose()?;
        // SAFETY: the handler is a plain function of the program.
        unsafe { on_exit(ended, std::process::id() as *mut c_void) };
        Ok(Saver { folder, store, quantum, every, saved: Instant::now(), pending })
    }

    /// A pointer to the end of a saved allocation counts too, unless another allocation begins there.
    fn place(&self, address: usize) -> Option<(i64, u64)> {
        let find = |fits: fn(&u64, &u64) -> bool| {
            self.tracked.iter().find_map(|(id, Allocation { region, .. })| {
                let offset = address.wrapping_sub(region.address) as u64;
                fits(&offset, &region.len).then_some((*id, offset))
            })
        };
        find(u64::lt).or_else(|| find(u64::eq).filter(|_| !is_cuda_s(address)))
    }

    /// A plain `cudaFree` or a reset leaves their addresses to memory that isn't saved.
    fn forget_freed(&mut self) {
        self.tracked.retain(|_, own| {
            let ids = own.driver_id.zip(allocation_id(own.region.address));
            ids.is_none_or(|(then, now)| then == now)
        });
    }

    /// Whether the launch may write memory that isn't saved. A struct only gets a warning, since nothing tells
    /// which of its words are pointers, or which of those are to `const`.
    fn reaches_out(&mut self, line: c_int, Arguments { targets, words, .. }: &Arguments) -> bool {
        let unsaved = |address: &usize| *address != 0 && self.place(*address).is_none();
        let reaches_out = targets.iter().any(unsaved);
        let warning = if reaches_out {
            "is not saved, since it may write memory that isn't from BACKUP_cudaMalloc; \
             allocate that so, or pass it as a pointer to const"
        } else if words.iter().any(|own| unsaved(own) && is_cuda_s(*own)) {
            "has a struct that points to memory that isn't from BACKUP_cudaMalloc; \
             if the kernel writes there, a restart gives wrong results, so allocate it with that"
        } else {
            return false;
        };
        if self.warned.insert((line, warning)) {
            say(format!("the launch at line {line} {warning}"));
        }
        reaches_out
    }

    fn begin(&mut self, line: c_int) -> Result<()> {
        if self.launches == 0 {
            let path = std::env::var_os("BACKUP_DIR").and_then(|own| std::path::absolute(own).ok());
            self.saver = path.map(Backup::start).transpose()?;
            self.saver.is_none().then(|| say("BACKUP_DIR names no folder, so nothing is saved"));
        }
        let (number, arguments) = (self.launches, Arguments::take());
        self.launches += 1;
        let (mut reaches_out, mut layout) = (false, Layout::default());
        if self.saver.is_some() {
            self.forget_freed();
            reaches_out = self.reaches_out(line, &arguments);
            let pointers = arguments.targets.iter().chain(&arguments.sources);
            layout = Layout {
                shape: arguments.shape,
                pointers: pointers.map(|own| self.place(*own)).collect(),
            };
        }
        let resumed = self
            .saver
            .as_mut()
            .and_then(|own| own.pending.take_if(|own| own.1.progress.kernel == number));
        let may_save = !reaches_out && self.saver.as_ref().is_some_and(|own| own.pending.is_none());
        self.launch = Launch { numbers: arguments.numbers, layout, may_save, input: None };
        if let Some((image, State { input, layout, progress })) = &resumed {
            let has_moved = layout.as_ref().is_some_and(|own| *own != self.launch.layout);
            if !may_save || has_moved || *self.launch.input.insert(self.input()?) != *input {
                return Err(of_another_run());
            }
            self.tracked.iter().try_for_each(|(id, own)| own.region.load(image, *id))?;
            say(format!(
                "launch {number} goes on from block {} of {}",
                progress.done, progress.blocks
            ));
        }
        self.slices.begin(number, line.into(), resumed.map(|own| own.1.progress));
        Ok(())
    }

    fn next(&mut self, step: Step) -> Result<Option<Slice>> {
        let Some(saver) = self.saver.as_mut().filter(|_| self.launch.may_save) else {
            return Ok(self.slices.all_at_once(step));
        };
        let step = Step { quantum: saver.quantum, ..step };
        let has_run = self.slices.arrive(step)?;
        if self.slices.is_over() {
            return Ok(None);
        }
        let is_due =
            has_run && !self.slices.failed && saver.saved.elapsed().as_secs_f64() >= saver.every;
        if let Some(input) = self.launch.input.filter(|_| is_due) {
            let mut draft = saver
                .store
                .begin_differential(self.tracked.values().map(|own| own.region.len).sum());
            self.tracked.iter().for_each(|(id, own)| own.region.save(&mut draft, *id, None));
            let state = serde_json::to_value(State {
                input,
                layout: Some(self.launch.layout.clone()),
                progress: self.slices.progress(),
            });
            saver.store.commit(
                draft,
                self.launches - 1,
                state.expect("it has only plain fields"),
            )?;
            saver.saved = Instant::now();
        }
        if self.launch.input.is_none() && self.slices.planned(step).end < step.blocks {
            self.launch.input = Some(self.input()?);
        }
        Ok(Some(self.slices.next(step)))
    }

    fn forget(&mut self, address: usize) -> bool {
        let id = self.tracked.iter().rfind(|own| own.1.region.address == address).map(|own| *own.0);
        id.and_then(|own| self.tracked.remove(&own)).is_some()
    }
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_track(address: *mut c_void, len: u64) {
    with(|own| {
        let region = Region { address: address as usize, len };
        let driver_id = allocation_id(region.address);
        own.tracked.insert(own.allocations, Allocation { region, driver_id });
        own.allocations += 1;
        Ok(())
    });
}

/// Gives the allocation that `address` is, or points to.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_backup_forget(address: *mut c_void) -> *mut c_void {
    with(|own| {
        if address.is_null() || own.forget(address as usize) || is_cuda_s(address as usize) {
            return Ok(address);
        }
        // SAFETY: what is no allocation of CUDA's is the address of a pointer to one.
        let inner = unsafe { *address.cast::<*mut c_void>() };
        own.forget(inner as usize);
        Ok(inner)
    })
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_kernel(line: c_int) {
    turn::take();
    with(|own| own.begin(line));
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_slice(slice: &mut Slice, step: Step) -> c_int {
    let next = with(|own| own.next(step));
    next.is_none().then(turn::give_up);
    next.map(|own| *slice = own).is_some().into()
}
