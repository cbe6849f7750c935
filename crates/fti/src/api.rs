//! The C functions of `fti.h`. Each pointer is as that header and FTI's manual require.

use crate::memory::{Region, is_cuda_s};
use crate::mpi::Mpi;
use crate::session::Session;
use crate::slices::{Slice, Slices, Step};
use crate::{say, turn};
use serde_json::Value;
use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use warpguard_checkpoint::{Error, Level, Result};

const SCES: c_int = 0;
const DONE: c_int = 1;
const NSCS: c_int = -1;
const NREC: c_int = -2;

static SESSION: Mutex<Option<Session>> = Mutex::new(None);
/// For kernels that run while there is no session.
static UNPROTECTED: Mutex<Option<Slices>> = Mutex::new(None);
/// The sizes of the program's own types, whose IDs follow those of [`SIZES`].
static TYPES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

macro_rules! types {
    ($($id:literal $name:ident $size:expr,)*) => {
        $(#[unsafe(no_mangle)] static $name: c_int = $id;)*
        const SIZES: &[usize] = &[$($size),*];
    };
}

types! {
    0 FTI_CHAR 1, 1 FTI_SHRT 2, 2 FTI_INTG 4, 3 FTI_LONG size_of::<c_long>(),
    4 FTI_UCHR 1, 5 FTI_USHT 2, 6 FTI_UINT 4, 7 FTI_ULNG size_of::<c_long>(),
    8 FTI_SFLT 4, 9 FTI_DBLE 8, 10 FTI_LDBE 16,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Who says that a call failed.
#[derive(Clone, Copy, PartialEq)]
enum Voice {
    EachRank,
    /// All ranks have the same error.
    First,
}

fn with<T>(name: &str, voice: Voice, failed: T, work: impl FnOnce(&mut Session) -> Result<T>) -> T {
    static UNSTARTED: Once = Once::new();
    let Some(session) = &mut *lock(&SESSION) else {
        UNSTARTED.call_once(|| {
            say(format!("error: {name}: FTI_Init has not succeeded, so nothing is protected"))
        });
        return failed;
    };
    work(session).unwrap_or_else(|error| {
        let message = format!("error: {name}: {error}");
        if voice == Voice::First {
            session.warn(message)
        } else {
            say(message)
        }
        failed
    })
}

/// # Safety
/// It is null, or a C string.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a OsStr> {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(|own| OsStr::from_bytes(own.to_bytes()))
        .ok_or_else(|| Error("its text is a null pointer".into()))
}

/// With whether it is differential, which only level 4 can be.
fn level_of(level: c_int) -> Result<(Level, bool)> {
    match level {
        1..=8 => Ok((
            [Level::Local, Level::Partner, Level::Parity, Level::Global][(level as usize - 1) % 4],
            level == 8,
        )),
        9 => Err(Error("warpguard lacks FTI's HDF5 files; use level 4".into())),
        _ => Err(Error(format!(
            "there is no level {level}; use 1 to 4, or 8 for a differential checkpoint"
        ))),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_fti_init(config: *const c_char, mpi: &Mpi) -> c_int {
    let mut slot = lock(&SESSION);
    // SAFETY: the program vouches for it.
    match unsafe { text(config) }.and_then(|path| Session::start(Path::new(path), *mpi)) {
        Ok(session) => {
            if slot.insert(session).is_refused() {
                NREC
            } else {
                SCES
            }
        }
        Err(error) => {
            (mpi.everyone().rank() == 0).then(|| say(format!("error: FTI_Init: {error}")));
            NSCS
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Status() -> c_int {
    lock(&SESSION).as_ref().map_or(0, Session::status)
}

#[unsafe(no_mangle)]
extern "C" fn FTI_InitType(ty: Option<&mut c_int>, size: c_int) -> c_int {
    let Some(ty) = ty.filter(|_| size > 0) else {
        say("error: FTI_InitType needs a place for the type, and a size above 0");
        return NSCS;
    };
    let mut types = lock(&TYPES);
    *ty = (SIZES.len() + types.len()) as c_int;
    types.push(size as u64);
    SCES
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Protect(id: c_int, address: *mut c_void, count: i64, ty: c_int) -> c_int {
    with("FTI_Protect", Voice::EachRank, NSCS, |session| {
        let size = SIZES
            .iter()
            .map(|own| *own as u64)
            .chain(lock(&TYPES).iter().copied())
            .nth(ty as usize);
        let size = size.ok_or_else(|| {
            Error(format!("variable {id} has no known type; make one with FTI_InitType"))
        })?;
        let len = count
            .checked_mul(size as i64)
            .filter(|own| *own == 0 || *own > 0 && !address.is_null());
        let len = len.ok_or_else(|| {
            Error(format!("variable {id} can't have {count} elements at {address:?}"))
        })?;
        if id == NSCS && session.variables.has_missed {
            return Err(Error("-1 is what FTI_getIDFromString gave for an unknown name; get an ID from FTI_setIDFromString".into()));
        }
        session.variables.protect(id, Region { address: address as usize, len: len as u64 });
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_setIDFromString(name: *const c_char) -> c_int {
    // SAFETY: the program vouches for it.
    let name = unsafe { text(name) };
    with("FTI_setIDFromString", Voice::EachRank, NSCS, |session| {
        Ok(session.variables.name(&name?.to_string_lossy()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_getIDFromString(name: *const c_char) -> c_int {
    // SAFETY: the program vouches for it.
    let name = unsafe { text(name) };
    with("FTI_getIDFromString", Voice::EachRank, NSCS, |session| {
        Ok(session.variables.look_up(&name?.to_string_lossy()).unwrap_or(NSCS))
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_GetStoredSize(id: c_int) -> i64 {
    with("FTI_GetStoredSize", Voice::EachRank, 0, |session| {
        Ok(session
            .stored()
            .ok()
            .and_then(|own| own.0.variable(id.into()))
            .map_or(0, |own| own.len as i64))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_Realloc(id: c_int, address: *mut c_void) -> *mut c_void {
    with("FTI_Realloc", Voice::EachRank, address, |session| {
        let (image, variables) = session.stored()?;
        let len = image
            .variable(id.into())
            .ok_or_else(|| Error(format!("variable {id} is not in the checkpoint")))?
            .len;
        if is_cuda_s(address as usize) {
            return Err(Error(format!(
                "variable {id} is CUDA's memory; allocate FTI_GetStoredSize bytes, and protect those"
            )));
        }
        // SAFETY: the program vouches that it came from `malloc`.
        let moved = unsafe { libc::realloc(address, len.max(1) as usize) };
        if moved.is_null() {
            return Err(Error(format!("there is no memory for the {len} bytes of variable {id}")));
        }
        variables.protect(id, Region { address: moved as usize, len });
        Ok(moved)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Checkpoint(id: c_int, level: c_int) -> c_int {
    with("FTI_Checkpoint", Voice::First, NSCS, |session| {
        let (level, differential) = level_of(level)?;
        session
            .checkpoint(id, level, differential, Value::Null)
            .map(|taken| if taken { DONE } else { SCES })
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Snapshot() -> c_int {
    let restarts = FTI_Status() != 0;
    with("FTI_Snapshot", Voice::First, if restarts { NREC } else { NSCS }, |session| match () {
        () if session.is_refused() => Ok(NREC),
        () if restarts => session.recover().map(|()| SCES).inspect_err(|_| session.refuse()),
        () => session.snapshot().map(|taken| if taken { DONE } else { SCES }),
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Recover() -> c_int {
    with("FTI_Recover", Voice::First, NREC, |session| session.recover().map(|()| SCES))
}

#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVarInit() -> c_int {
    with("FTI_RecoverVarInit", Voice::EachRank, NSCS, |session| session.stored().map(|_| SCES))
}

#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVar(id: c_int) -> c_int {
    with("FTI_RecoverVar", Voice::EachRank, NREC, |session| {
        let (image, variables) = session.stored()?;
        let region = variables.get(id)?;
        region.fits(image, id.into())?;
        region
            .load(image, id.into())
            .unwrap_or_else(|error| session.abort(format!("the recovery broke off: {error}")));
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVarFinalize() -> c_int {
    with("FTI_RecoverVarFinalize", Voice::EachRank, NSCS, |session| {
        session.recovered();
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_InitICP(id: c_int, level: c_int, activate: bool) -> c_int {
    with("FTI_InitICP", Voice::First, NSCS, |session| {
        if activate {
            let begun = level_of(level)
                .and_then(|(level, differential)| session.begin(id, level, differential));
            session.not_begun = begun.is_err();
            session.incremental = begun?;
        }
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_AddVarICP(id: c_int) -> c_int {
    with("FTI_AddVarICP", Voice::EachRank, NSCS, |session| {
        session
            .incremental
            .as_mut()
            .map_or(Ok(()), |own| own.add(&session.variables, id))
            .map(|()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_FinalizeICP() -> c_int {
    with("FTI_FinalizeICP", Voice::First, NSCS, |session| {
        if std::mem::take(&mut session.not_begun) && session.incremental.is_none() {
            return Ok(NSCS);
        }
        session
            .incremental
            .take()
            .map_or(Ok(()), |own| session.commit(own, Value::Null))
            .map(|()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Finalize() -> c_int {
    let finished = lock(&SESSION).take().map(Session::finish);
    finished.map_or(NSCS, |own| {
        own.inspect_err(|error| say(format!("error: FTI_Finalize: {error}")))
            .map_or(NSCS, |()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_fti_kernel(id: c_int) -> c_int {
    let has_waited = turn::take();
    lock(&UNPROTECTED).get_or_insert_default().begin(id.into(), 0, None);
    let runs = with("FTI_Protect_Kernel", Voice::First, true, |session| {
        if has_waited {
            session.abort("two host threads launch protected kernels at once, and a restart needs them in one order; launch them from one thread");
        }
        Ok(session.begin_kernel(id))
    });
    (!runs).then(turn::give_up);
    runs.into()
}

#[unsafe(no_mangle)]
extern "C" fn warpguard_fti_slice(slice: &mut Slice, step: Step) -> c_int {
    let next = match &mut *lock(&SESSION) {
        Some(session) => session.next_slice(step),
        None => lock(&UNPROTECTED).get_or_insert_default().all_at_once(step),
    };
    next.is_none().then(turn::give_up);
    next.map(|own| *slice = own).is_some().into()
}
