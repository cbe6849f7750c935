//! The C functions of `cuda_backup.h`.
//!
//! Such a program declares no state of its host, which may depend on what earlier kernels gave it. So a restart
//! runs those again, and takes from the checkpoint only the launch that it was saved in.

use crate::arguments::Arguments;
use crate::launch::{self, Slicer};
use crate::lock;
use crate::memory::{Region, allocation_id, belongs_to_cuda, hash_of};
use crate::reach::{Fingerprint, Reach};
use crate::slices::{Progress, Slice, Slices, Step};
use crate::{REFUSED, on_success, say};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::hash::Hasher;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;
use twox_hash::XxHash3_64;
use warpguard_store::{Error, Folder, Image, Result, Store};

/// What a checkpoint stores besides memory. The field names are the stored format.
#[derive(Serialize, Deserialize)]
struct State {
    /// Computed only for a launch that takes several slices.
    input: u64,
    /// A checkpoint that lacks it is resumed without this check.
    #[serde(default)]
    layout: Option<Layout>,
    /// The launch's fingerprints when it began and when it was saved. Version 1 lacks them.
    #[serde(default)]
    fingerprints: Option<[Fingerprint; 2]>,
    progress: Progress,
}

/// A launch's shape, and the saved allocation and offset of each of its pointers.
#[derive(PartialEq, Serialize, Deserialize)]
struct Layout {
    shape: [u32; 6],
    pointers: Vec<Option<(i64, u64)>>,
}

/// The folder that `BACKUP_DIR` names, and when to save into it.
struct Saver {
    folder: Folder,
    store: Store,
    /// The time of a slice, in seconds.
    quantum: f64,
    /// The least time between two checkpoints, in seconds.
    every: f64,
    saved: Instant,
    /// The checkpoint of a restart, until the program comes to the launch that it was saved in.
    pending: Option<(Image, State)>,
}

struct Allocation {
    region: Region,
    /// The driver's ID of the allocation, which tells it from a later one at the same address.
    driver_id: Option<u64>,
}

/// The library's state in a program that uses `cuda_backup.h`.
#[derive(Default)]
struct Backup {
    /// The allocations from `BACKUP_cudaMalloc` and its variants, numbered in the order in which
    /// they were made.
    tracked: BTreeMap<i64, Allocation>,
    allocations: i64,
    launches: i64,
    slices: Slices,
    saver: Option<Saver>,
    may_save: bool,
    /// Only a launch that takes several slices needs it.
    input: Option<Input>,
}

/// What the present launch began with.
struct Input {
    hash: u64,
    reach: Reach,
    /// A hash of the unsaved parts of each of [`Reach::neighbours`].
    neighbours: Vec<u64>,
}

static BACKUP: Mutex<Option<Backup>> = Mutex::new(None);

fn with_backup<T>(work: impl FnOnce(&mut Backup) -> Result<T>) -> T {
    let outcome = work(lock(&BACKUP).get_or_insert_default());
    outcome.unwrap_or_else(|error| {
        say(format!("error: {error}. Any checkpoint in BACKUP_DIR is kept"));
        std::process::exit(REFUSED)
    })
}

fn of_another_run(difference: &str) -> Error {
    Error(format!(
        "the checkpoint is of other arguments or data ({difference}); use another folder"
    ))
}

/// The ID in a checkpoint of a buffer that isn't from `BACKUP_cudaMalloc`, by its index in the launch's reach.
fn id_of_buffer(index: usize) -> i64 {
    -1 - index as i64
}

/// Reads a time in seconds from the environment variable `name`.
fn seconds(name: &str, default: f64) -> Result<f64> {
    let value =
        std::env::var_os(name).map_or(Some(default), |text| text.to_str()?.trim().parse().ok());
    value
        .filter(|seconds| *seconds >= 0.0)
        .ok_or_else(|| Error(format!("{name} must be seconds, such as 0.5")))
}

/// Removes the checkpoints after a successful run, so that the next starts afresh.
fn clear_at_exit() {
    match lock(&BACKUP).as_mut().and_then(|backup| backup.saver.take()) {
        Some(Saver { pending: None, folder, .. }) => folder.clear(),
        Some(_) => say(
            "the program never came to the launch that BACKUP_DIR holds a checkpoint of, which is kept",
        ),
        None => {}
    }
}

impl Backup {
    fn regions(&self) -> Vec<(i64, Region)> {
        self.tracked.iter().map(|(id, allocation)| (*id, allocation.region)).collect()
    }

    fn reach(&self, arguments: &Arguments) -> Result<Reach> {
        Reach::of(arguments, self.regions())?.read()
    }

    fn input(&self, arguments: &Arguments) -> Result<Input> {
        let mut hasher = XxHash3_64::new();
        std::env::args_os()
            .skip(1)
            .for_each(|word| hasher.write(&[word.as_encoded_bytes(), &[0]].concat()));
        hasher.write(&arguments.numbers);
        for Allocation { region, .. } in self.tracked.values() {
            hasher.write(&region.len.to_le_bytes());
            region.for_each_chunk(|chunk| hasher.write(chunk))?;
        }
        let reach = self.reach(arguments)?;
        reach.require_bounds(arguments)?;
        let neighbours =
            reach.neighbours.iter().map(|buffer| hash_of(reach.unsaved(buffer.region)));
        Ok(Input { hash: hasher.finish(), neighbours: neighbours.collect::<Result<_>>()?, reach })
    }

    fn layout(&self, arguments: &Arguments) -> Layout {
        let pointers = arguments.targets.iter().chain(&arguments.sources);
        Layout {
            shape: arguments.shape,
            pointers: pointers.map(|address| self.place(*address)).collect(),
        }
    }

    fn open(path: PathBuf) -> Result<Saver> {
        let quantum = seconds("BACKUP_QUANTUM", 1.0)?;
        let every = seconds("BACKUP_EVERY", quantum)?;
        let folder = Folder::claim(&path)?;
        let mut store = Store::alone(&folder.path);
        store.keeps_layers = true;
        let open = |image: Image| {
            State::deserialize(image.state())
                .map(|state| (image, state))
                .map_err(|_| of_another_run("cuda_backup.h didn't write it"))
        };
        let pending = store
            .recover(|note| say(note))?
            .map(|manifest| store.open(&manifest).and_then(open))
            .transpose()?;
        on_success(clear_at_exit);
        Ok(Saver { folder, store, quantum, every, saved: Instant::now(), pending })
    }

    /// The tracked allocation and the offset that `address` points to. A pointer to the end of an
    /// allocation counts too, unless another allocation begins there.
    fn place(&self, address: usize) -> Option<(i64, u64)> {
        let find = |fits: fn(&u64, &u64) -> bool| {
            self.tracked.iter().find_map(|(id, Allocation { region, .. })| {
                let offset = address.wrapping_sub(region.address) as u64;
                fits(&offset, &region.len).then_some((*id, offset))
            })
        };
        find(u64::lt).or_else(|| find(u64::eq).filter(|_| !belongs_to_cuda(address)))
    }

    /// Stops tracking allocations that a plain `cudaFree` or a reset has freed. Their addresses may
    /// now belong to memory that isn't saved.
    fn forget_freed(&mut self) {
        self.tracked.retain(|_, allocation| {
            let ids = allocation.driver_id.zip(allocation_id(allocation.region.address));
            ids.is_none_or(|(then, now)| then == now)
        });
    }

    /// Loads the checkpoint, if this launch begins as the saved one did.
    fn resume(&mut self, arguments: &Arguments, image: &Image, state: &State) -> Result<()> {
        let input = self.input(arguments)?;
        let require_same = |reach: &Reach, which: usize| {
            let difference =
                state.fingerprints.as_ref().and_then(|both| reach.difference_from(&both[which]));
            difference
                .map_or(Ok(()), |what| Err(of_another_run(&format!("in {arguments}, {what}"))))
        };
        require_same(&input.reach, 0)?;
        if state.layout.as_ref().is_some_and(|layout| *layout != self.layout(arguments)) {
            return Err(of_another_run(&format!(
                "{arguments} has another shape or other pointers"
            )));
        } else if input.hash != state.input {
            return Err(of_another_run(
                "the command line, the launch's numbers or the saved allocations differ",
            ));
        }
        self.regions().into_iter().try_for_each(|(id, region)| region.load(image, id))?;
        for (index, buffer) in input.reach.buffers.iter().enumerate() {
            if image.variable(id_of_buffer(index)).is_some() {
                buffer.region.load(image, id_of_buffer(index))?;
            }
        }
        // This finds addresses of the earlier run that the kernel had stored.
        require_same(&self.reach(arguments)?, 1)?;
        self.input = Some(input);
        Ok(())
    }

    /// Saves the tracked allocations, and all other memory that the launch has changed so far.
    fn save(&mut self, arguments: &Arguments) -> Result<()> {
        let Some(input) = &self.input else { return Ok(()) };
        let (now, mut regions) = (self.reach(arguments)?, self.regions());
        now.require_all_state(arguments)?;
        for index in now.changed_since(&input.reach.fingerprint) {
            let buffer = &now.buffers[index];
            if input.reach.buffers.get(index).map(|earlier| earlier.region) != Some(buffer.region) {
                return Err(Error(format!(
                    "{arguments} changes which allocations its pointers lead to, so it can't be resumed; launch it without the macro"
                )));
            } else if !now.unsaved(buffer.region).is_empty() {
                regions.push((id_of_buffer(index), buffer.region));
            }
        }
        for (buffer, hash) in input.reach.neighbours.iter().zip(&input.neighbours) {
            let is_reached = now.buffers.iter().any(|reached| reached.region == buffer.region);
            if !is_reached && hash_of(now.unsaved(buffer.region))? != *hash {
                return Err(Error(format!(
                    "{arguments} writes to {}; allocate that with BACKUP_cudaMalloc",
                    buffer.label
                )));
            }
        }
        let state = State {
            input: input.hash,
            layout: Some(self.layout(arguments)),
            fingerprints: Some([input.reach.fingerprint.clone(), now.fingerprint]),
            progress: self.slices.progress(),
        };
        let Some(saver) = &mut self.saver else { return Ok(()) };
        let mut draft =
            saver.store.begin_differential(regions.iter().map(|(_, region)| region.len).sum());
        regions.iter().for_each(|(id, region)| region.save(&mut draft, *id, None));
        let state = serde_json::to_value(state).expect("it has only plain fields");
        saver.store.commit(draft, self.launches - 1, state)?;
        saver.saved = Instant::now();
        Ok(())
    }

    /// Stops tracking the allocation at `address`, and returns whether there was one.
    fn forget(&mut self, address: usize) -> bool {
        let found =
            self.tracked.iter().rfind(|(_, allocation)| allocation.region.address == address);
        let id = found.map(|(id, _)| *id);
        id.and_then(|id| self.tracked.remove(&id)).is_some()
    }
}

impl Slicer for Backup {
    fn start(&mut self, arguments: &Arguments, _: Step) -> Result<()> {
        if self.launches == 0 {
            let path =
                std::env::var_os("BACKUP_DIR").and_then(|path| std::path::absolute(path).ok());
            self.saver = path.map(Backup::open).transpose()?;
            self.saver.is_none().then(|| say("BACKUP_DIR names no folder, so nothing is saved"));
        }
        let number = self.launches;
        (self.launches, self.input) = (number + 1, None);
        let pending = self.saver.as_mut().map(|saver| &mut saver.pending);
        let resumed = pending
            .and_then(|pending| pending.take_if(|(_, state)| state.progress.kernel == number));
        self.may_save = self.saver.as_ref().is_some_and(|saver| saver.pending.is_none());
        if self.may_save {
            self.forget_freed();
        }
        if let Some((image, state)) = &resumed {
            self.resume(arguments, image, state)?;
            let Progress { done, blocks, .. } = state.progress;
            say(format!("launch {number} goes on from block {done} of {blocks}"));
        }
        self.slices.begin(number, arguments.site as i64, resumed.map(|(_, state)| state.progress));
        Ok(())
    }

    fn next(&mut self, arguments: &Arguments, step: Step) -> Result<Option<Slice>> {
        let Some(saver) = self.saver.as_ref().filter(|_| self.may_save) else {
            return Ok(self.slices.all_at_once(step));
        };
        let step = Step { quantum: saver.quantum, ..step };
        let has_run = self.slices.finish_slice(step)?;
        if self.slices.is_over() {
            return Ok(None);
        }
        if has_run && !self.slices.failed && saver.saved.elapsed().as_secs_f64() >= saver.every {
            self.save(arguments)?;
        }
        if self.input.is_none() && self.slices.planned(step).end < step.blocks {
            self.input = Some(self.input(arguments)?);
        }
        Ok(Some(self.slices.next(step)))
    }
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_track(address: *mut c_void, len: u64) {
    with_backup(|backup| {
        let region = Region { address: address as usize, len };
        let driver_id = allocation_id(region.address);
        backup.tracked.insert(backup.allocations, Allocation { region, driver_id });
        backup.allocations += 1;
        Ok(())
    });
}

/// Stops tracking an allocation, and returns the pointer to free. `address` is that pointer, or the
/// address of a host variable that holds it.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_backup_forget(address: *mut c_void) -> *mut c_void {
    with_backup(|backup| {
        if address.is_null() || backup.forget(address as usize) || belongs_to_cuda(address as usize)
        {
            return Ok(address);
        }
        // SAFETY: what is no allocation of CUDA's is the address of a pointer to one.
        let inner = unsafe { *address.cast::<*mut c_void>() };
        backup.forget(inner as usize);
        Ok(inner)
    })
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_kernel() {
    launch::begin();
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_backup_slice(slice: &mut Slice, step: Step) -> bool {
    with_backup(|backup| launch::advance(backup, slice, step))
}
