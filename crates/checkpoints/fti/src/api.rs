//! The C functions of `fti.h`. Each pointer is as that header and FTI's manual require.

use crate::arguments::Arguments;
use crate::launch::{self, Slicer};
use crate::memory::{Region, belongs_to_cuda};
use crate::mpi::Mpi;
use crate::session::{FAILED_PROTECTS, Session, State};
use crate::slices::{Slice, Slices, Step};
use crate::{REFUSED, launch_lock, lock, on_success, say};

use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_void};
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Mutex, Once};
use warpguard_store::{Error, Level, Result};

// The return codes of `fti.h`: success, a checkpoint was taken, failure, and failed recovery.
const SCES: c_int = 0;
const DONE: c_int = 1;
const NSCS: c_int = -1;
const NREC: c_int = -2;

static SESSION: Mutex<Option<Session>> = Mutex::new(None);
/// Why the latest `FTI_Init` has failed, and the way to end the job.
static FAILED_START: Mutex<Option<(Error, Mpi)>> = Mutex::new(None);
/// For kernels that run while there is no session.
static UNPROTECTED: Mutex<Option<Slices>> = Mutex::new(None);
/// The sizes of the program's own types, whose IDs follow those of [`BASIC_TYPES`].
static TYPES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

macro_rules! types {
    ($($id:literal $name:ident $size:expr,)*) => {
        $(#[unsafe(no_mangle)] static $name: c_int = $id;)*
        const BASIC_TYPES: &[(&str, usize)] = &[$((stringify!($name), $size)),*];
    };
}

// No type has the ID 0, which a static variable has before `FTI_InitType`.
types! {
    1 FTI_CHAR 1, 2 FTI_SHRT 2, 3 FTI_INTG 4, 4 FTI_LONG size_of::<c_long>(),
    5 FTI_UCHR 1, 6 FTI_USHT 2, 7 FTI_UINT 4, 8 FTI_ULNG size_of::<c_long>(),
    9 FTI_SFLT 4, 10 FTI_DBLE 8, 11 FTI_LDBE 16,
}

/// Which ranks print the error when a call fails.
#[derive(Clone, Copy, PartialEq)]
enum Reporter {
    EachRank,
    /// For collective calls, in which all ranks get the same error.
    RankZero,
}

/// Runs `work` for the C function `name`. If there is no session or `work` fails, it prints the
/// error and returns `failed`.
fn with_session<T>(
    name: &str,
    reporter: Reporter,
    failed: T,
    work: impl FnOnce(&mut Session) -> Result<T>,
) -> T {
    static UNSTARTED: Once = Once::new();
    let Some(session) = &mut *lock(&SESSION) else {
        UNSTARTED.call_once(|| {
            say(format!("error: {name}: FTI_Init has not succeeded, so nothing is protected"))
        });
        return failed;
    };
    work(session).unwrap_or_else(|error| {
        let message = format!("error: {name}: {error}");
        if reporter == Reporter::RankZero {
            session.warn(message)
        } else {
            say(message)
        }
        failed
    })
}

/// Ends the job while there is no session.
fn abort(error: impl Display) -> ! {
    say(format!("error: {error}. The job ends here, and its checkpoints are kept"));
    let mpi = lock(&FAILED_START).as_ref().map(|(_, mpi)| *mpi);
    mpi.map_or_else(|| std::process::exit(REFUSED), |mpi| mpi.end(REFUSED))
}

/// Like [`with_session`], for a call that saves or loads. Many programs ignore the results of those
/// and would run on unprotected, so without a session the job ends.
fn with_checkpoints<T>(
    name: &str,
    reporter: Reporter,
    failed: T,
    work: impl FnOnce(&mut Session) -> Result<T>,
) -> T {
    if lock(&SESSION).is_none() {
        let cause =
            lock(&FAILED_START).as_ref().map(|(error, _)| format!("FTI_Init has failed: {error}"));
        let cause = cause.unwrap_or("it comes before FTI_Init or after FTI_Finalize".into());
        abort(format!("{name} can't work, since {cause}"));
    }
    with_session(name, reporter, failed, work)
}

/// # Safety
/// `pointer` is null, or points to a C string.
unsafe fn text<'a>(pointer: *const c_char) -> Result<&'a OsStr> {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.map(|text| OsStr::from_bytes(text.to_bytes()))
        .ok_or_else(|| Error("its text is a null pointer".into()))
}

/// Converts FTI's number for a level. The `bool` says whether the checkpoint is differential, which
/// only level 4 can be.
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

fn result_of_start(session: &Session) -> c_int {
    if session.has_started_over { NREC } else { SCES }
}

/// Fails a program whose restart never came to its saved kernel. This runs at exit, since a program
/// may end without `FTI_Finalize`.
fn check_at_exit() {
    let session = SESSION.try_lock().ok();
    if let Some(cause) = session.and_then(|session| session.as_ref()?.missed_kernel()) {
        say(format!("error: {cause}"));
        // SAFETY: it has no conditions. A handler of `exit` must not call `exit`.
        unsafe { libc::_exit(REFUSED) }
    }
}

/// Whether this `FTI_Init` repeats an earlier one. If so, `result` is set to what the earlier one
/// returned.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_fti_has_started(
    config: *const c_char,
    ranks: c_int,
    result: &mut c_int,
) -> bool {
    let mut slot = lock(&SESSION);
    let Some(session) = &*slot else { return false };
    // SAFETY: the program vouches for it.
    if unsafe { text(config) }
        .is_ok_and(|path| session.is_started_from(Path::new(path), ranks as usize))
    {
        *result = result_of_start(session);
        return true;
    } else if !session.is_unused() {
        session.abort("FTI_Init is called again with another file or other ranks, which would drop what the first has set up; call FTI_Finalize before it");
    }
    *slot = None;
    false
}

#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_fti_init(config: *const c_char, mpi: &Mpi) -> c_int {
    static AT_EXIT: Once = Once::new();
    AT_EXIT.call_once(|| on_success(check_at_exit));
    let mut slot = lock(&SESSION);
    // SAFETY: the program vouches for it.
    let started = unsafe { text(config) }.and_then(|path| Session::start(Path::new(path), *mpi));
    *lock(&FAILED_START) = started.as_ref().err().map(|error| (error.clone(), *mpi));
    match started {
        Ok(session) => result_of_start(slot.insert(session)),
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
    *ty = (1 + BASIC_TYPES.len() + types.len()) as c_int;
    types.push(size as u64);
    SCES
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Protect(id: c_int, address: *mut c_void, count: i64, ty: c_int) -> c_int {
    lock(&FAILED_PROTECTS).insert(id);
    with_session("FTI_Protect", Reporter::EachRank, NSCS, |session| {
        let index = (ty as usize).wrapping_sub(1);
        let basic = BASIC_TYPES.get(index).map(|(name, size)| (name.to_string(), *size as u64));
        let known = basic.or_else(|| {
            let size = *lock(&TYPES).get(index - BASIC_TYPES.len())?;
            Some((format!("of {size} bytes"), size))
        });
        let (ty, size) = known.ok_or_else(|| {
            Error(format!("variable {id} has no known type; make one with FTI_InitType"))
        })?;
        let len = count
            .checked_mul(size as i64)
            .filter(|len| *len == 0 || *len > 0 && !address.is_null());
        let len = len.ok_or_else(|| {
            Error(format!("variable {id} can't have {count} elements at {address:?}"))
        })?;
        if id == NSCS && session.variables.has_failed_lookup {
            return Err(Error("-1 is what FTI_getIDFromString gave for an unknown name; get an ID from FTI_setIDFromString".into()));
        }
        session.variables.protect(
            id,
            Region { address: address as usize, len: len as u64 },
            Some(ty),
        );
        lock(&FAILED_PROTECTS).remove(&id);
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_setIDFromString(name: *const c_char) -> c_int {
    // SAFETY: the program vouches for it.
    let name = unsafe { text(name) };
    with_session("FTI_setIDFromString", Reporter::EachRank, NSCS, |session| {
        Ok(session.variables.name(&name?.to_string_lossy()))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_getIDFromString(name: *const c_char) -> c_int {
    // SAFETY: the program vouches for it.
    let name = unsafe { text(name) };
    with_session("FTI_getIDFromString", Reporter::EachRank, NSCS, |session| {
        Ok(session.variables.look_up(&name?.to_string_lossy()).unwrap_or(NSCS))
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_GetStoredSize(id: c_int) -> i64 {
    with_session("FTI_GetStoredSize", Reporter::EachRank, 0, |session| {
        let stored = session.stored().ok();
        Ok(stored
            .and_then(|(stored, variables)| variables.find(&stored.image, id))
            .map_or(0, |variable| variable.len as i64))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn FTI_Realloc(id: c_int, address: *mut c_void) -> *mut c_void {
    with_session("FTI_Realloc", Reporter::EachRank, address, |session| {
        let (stored, variables) = session.stored()?;
        let absent = || Error(format!("{} is not in the checkpoint", variables.label(id)));
        let len = variables.find(&stored.image, id).ok_or_else(absent)?.len;
        if belongs_to_cuda(address as usize) {
            return Err(Error(format!(
                "variable {id} is CUDA's memory; allocate FTI_GetStoredSize bytes, and protect those"
            )));
        }
        // SAFETY: the program vouches that it came from `malloc`.
        let moved = unsafe { libc::realloc(address, len.max(1) as usize) };
        if moved.is_null() {
            return Err(Error(format!("there is no memory for the {len} bytes of variable {id}")));
        }
        let ty = variables.types.get(&id).or(stored.types.get(&id)).cloned();
        variables.protect(id, Region { address: moved as usize, len }, ty);
        Ok(moved)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Checkpoint(id: c_int, level: c_int) -> c_int {
    with_checkpoints("FTI_Checkpoint", Reporter::RankZero, NSCS, |session| {
        let (level, differential) = level_of(level)?;
        session
            .checkpoint(id, level, differential, State::default())
            .map(|taken| if taken { DONE } else { SCES })
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Snapshot() -> c_int {
    with_checkpoints("FTI_Snapshot", Reporter::RankZero, NSCS, |session| {
        session.snapshot().map(|taken| if taken { DONE } else { SCES })
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Recover() -> c_int {
    with_checkpoints("FTI_Recover", Reporter::EachRank, NREC, |session| {
        session.recover().map(|()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVarInit() -> c_int {
    with_checkpoints("FTI_RecoverVarInit", Reporter::EachRank, NSCS, |session| {
        if session.status() == 0 { Ok(SCES) } else { session.stored().map(|_| SCES) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVar(id: c_int) -> c_int {
    with_checkpoints("FTI_RecoverVar", Reporter::EachRank, NREC, |session| {
        session.recover_variable(id).map(|()| SCES)
    })
}

/// This doesn't end the restart, since `FTI_Recover` or `FTI_Snapshot` may load the other
/// variables.
#[unsafe(no_mangle)]
extern "C" fn FTI_RecoverVarFinalize() -> c_int {
    with_session("FTI_RecoverVarFinalize", Reporter::EachRank, NSCS, |_| Ok(SCES))
}

#[unsafe(no_mangle)]
extern "C" fn FTI_InitICP(id: c_int, level: c_int, activate: bool) -> c_int {
    with_checkpoints("FTI_InitICP", Reporter::RankZero, NSCS, |session| {
        if activate {
            let checkpoint = level_of(level)
                .and_then(|(level, differential)| session.begin(id, level, differential));
            session.incremental_failed = checkpoint.is_err();
            session.incremental = checkpoint?;
        }
        Ok(SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_AddVarICP(id: c_int) -> c_int {
    with_checkpoints("FTI_AddVarICP", Reporter::EachRank, NSCS, |session| {
        session
            .incremental
            .as_mut()
            .map_or(Ok(()), |checkpoint| checkpoint.add(&session.variables, id))
            .map(|()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_FinalizeICP() -> c_int {
    with_checkpoints("FTI_FinalizeICP", Reporter::RankZero, NSCS, |session| {
        if std::mem::take(&mut session.incremental_failed) && session.incremental.is_none() {
            return Ok(NSCS);
        }
        session
            .incremental
            .take()
            .map_or(Ok(()), |checkpoint| session.commit(checkpoint, State::default()))
            .map(|()| SCES)
    })
}

#[unsafe(no_mangle)]
extern "C" fn FTI_Finalize() -> c_int {
    let finished = lock(&SESSION).take().map(Session::finish);
    finished.map_or(NSCS, |result| {
        result
            .inspect_err(|error| say(format!("error: FTI_Finalize: {error}")))
            .map_or(NSCS, |()| SCES)
    })
}

/// Starts `FTI_Protect_Kernel`. Returns 0 if a restart is to skip the launch.
#[unsafe(no_mangle)]
unsafe extern "C" fn warpguard_fti_kernel(id: c_int, file: *const c_char, line: c_int) -> c_int {
    // SAFETY: the header gives a string literal.
    let file = unsafe { CStr::from_ptr(file) };
    let has_waited = launch::begin();
    let call = if lock(&FAILED_START).is_some() { with_checkpoints } else { with_session };
    let runs = call("FTI_Protect_Kernel", Reporter::RankZero, true, |session: &mut Session| {
        if has_waited {
            session.abort("two host threads launch protected kernels at once, and a restart needs them in one order; launch them from one thread");
        }
        Ok(session.begin_kernel(id, file, line))
    });
    (!runs).then(launch_lock::release);
    runs.into()
}

/// Runs each launch in one piece.
impl Slicer for Slices {
    fn start(&mut self, _: &Arguments, _: Step) -> Result<()> {
        self.begin(0, 0, None);
        Ok(())
    }

    fn next(&mut self, _: &Arguments, step: Step) -> Result<Option<Slice>> {
        Ok(self.all_at_once(step))
    }
}

/// One step of `FTI_Protect_Kernel`'s loop. See [`launch::advance`].
#[unsafe(no_mangle)]
extern "C" fn warpguard_fti_slice(slice: &mut Slice, step: Step) -> bool {
    match &mut *lock(&SESSION) {
        Some(session) => {
            launch::advance(session, slice, step).unwrap_or_else(|error| session.abort(error))
        }
        None => launch::advance(lock(&UNPROTECTED).get_or_insert_default(), slice, step)
            .unwrap_or_else(|error| abort(error)),
    }
}
