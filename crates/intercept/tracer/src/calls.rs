//! The system calls that concern files, and the seccomp filter that stops at them.

use libc::*;

/// Whether a call follows a link at the end of its path.
#[derive(Debug, Clone, Copy)]
pub enum Follow {
    Always,
    Never,
    /// Unless the argument with this index has `AT_SYMLINK_NOFOLLOW`.
    Unless(usize),
    /// If the argument with this index has `AT_SYMLINK_FOLLOW`.
    If(usize),
}

/// The indices of the arguments that name a file.
#[derive(Debug, Clone, Copy)]
pub struct PathArg {
    /// The argument with the descriptor of the folder in which a relative path starts. `None` if it
    /// starts in the working folder.
    pub folder: Option<usize>,
    pub path: usize,
    pub follow: Follow,
}

/// What a system call does to files.
#[derive(Debug, Clone, Copy)]
// The calls without a descriptor exist on x86-64 only.
#[cfg_attr(target_arch = "aarch64", allow(dead_code))]
pub enum Call {
    /// Changes nothing, and reads no content.
    Inspect(PathArg),
    Execute(PathArg),
    /// Opens a file. The number is the index of the argument with the flags, which `creat` lacks.
    Open(PathArg, Option<usize>),
    /// Makes a folder, a link or a node.
    Create(PathArg),
    /// Changes the attributes.
    SetAttributes(PathArg),
    /// Changes the attributes of the file whose descriptor is the first argument.
    SetOpenFileAttributes,
    Truncate(PathArg),
    Unlink(PathArg),
    RemoveFolder(PathArg),
    /// Unlinks a file or removes a folder, as the flags in the third argument say.
    UnlinkAt(PathArg),
    Rename(PathArg, PathArg),
    Link(PathArg, PathArg),
    /// Lists a folder's entries.
    List,
    /// Asks for the working folder's path.
    WorkingFolder,
    Bind,
    Connect,
    /// Writes to a file, or may report that an earlier write found no room. The number is the index
    /// of the argument with the descriptor.
    Write(usize, WritePosition),
    /// Changes the length of the file whose descriptor is the first argument.
    Resize,
    /// Maps a file so that stores reach it.
    MapShared,
    /// Reads from standard input.
    ReadInput,
    /// Would get round the tracer. In the error message, the text follows "the program".
    Unsupported(&'static str),
}

/// Where in a file a call writes, unless the file is open for appending.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WritePosition {
    /// At the descriptor's position.
    Position,
    /// At the offset in the fourth argument, or at the position if that is -1.
    Offset,
    /// At the position, unless the fourth argument points to an offset.
    PositionOrPointer,
    Anywhere,
    /// It only completes earlier writes.
    Nowhere,
}

/// A path in the argument with this index, relative to the working folder.
const fn plain(path: usize, follow: Follow) -> PathArg {
    PathArg { folder: None, path, follow }
}

/// A folder's descriptor in the argument with this index, and a path in the next, as `openat` has.
const fn at(folder: usize, follow: Follow) -> PathArg {
    PathArg { folder: Some(folder), path: folder + 1, follow }
}

use Call::*;
use Follow::*;
use WritePosition::*;

const MOUNTS: Call = Unsupported("mounts a file system, or enters a container");
const FCHMODAT2: c_long = 452;
/// The first call that is newer than this table.
const FIRST_UNKNOWN_CALL: u32 = 463;

const COMMON: &[(c_long, Call)] = &[
    (SYS_openat, Open(at(0, Always), Some(2))),
    (SYS_newfstatat, Inspect(at(0, Unless(3)))),
    (SYS_statx, Inspect(at(0, Unless(2)))),
    (SYS_faccessat, Inspect(at(0, Always))),
    (SYS_faccessat2, Inspect(at(0, Unless(3)))),
    (SYS_readlinkat, Inspect(at(0, Never))),
    (SYS_chdir, Inspect(plain(0, Always))),
    (SYS_statfs, Inspect(plain(0, Always))),
    (SYS_getxattr, Inspect(plain(0, Always))),
    (SYS_lgetxattr, Inspect(plain(0, Never))),
    (SYS_listxattr, Inspect(plain(0, Always))),
    (SYS_llistxattr, Inspect(plain(0, Never))),
    (SYS_inotify_add_watch, Inspect(plain(1, Always))),
    (SYS_execve, Execute(plain(0, Always))),
    (SYS_execveat, Execute(at(0, Unless(4)))),
    (SYS_mkdirat, Create(at(0, Never))),
    (SYS_mknodat, Create(at(0, Never))),
    (SYS_symlinkat, Create(at(1, Never))),
    (SYS_truncate, Truncate(plain(0, Always))),
    (SYS_ftruncate, Resize),
    (SYS_mmap, MapShared),
    (SYS_fchmodat, SetAttributes(at(0, Always))),
    (FCHMODAT2, SetAttributes(at(0, Unless(3)))),
    (SYS_fchownat, SetAttributes(at(0, Unless(4)))),
    (SYS_utimensat, SetAttributes(at(0, Unless(3)))),
    (SYS_setxattr, SetAttributes(plain(0, Always))),
    (SYS_lsetxattr, SetAttributes(plain(0, Never))),
    (SYS_removexattr, SetAttributes(plain(0, Always))),
    (SYS_lremovexattr, SetAttributes(plain(0, Never))),
    (SYS_fchmod, SetOpenFileAttributes),
    (SYS_fchown, SetOpenFileAttributes),
    (SYS_fsetxattr, SetOpenFileAttributes),
    (SYS_fremovexattr, SetOpenFileAttributes),
    (SYS_unlinkat, UnlinkAt(at(0, Never))),
    (SYS_renameat, Rename(at(0, Never), at(2, Never))),
    (SYS_renameat2, Rename(at(0, Never), at(2, Never))),
    (SYS_linkat, Link(at(0, If(4)), at(2, Never))),
    (SYS_getdents64, List),
    (SYS_getcwd, WorkingFolder),
    (SYS_bind, Bind),
    (SYS_connect, Connect),
    (SYS_write, Write(0, Position)),
    (SYS_writev, Write(0, Position)),
    (SYS_pwrite64, Write(0, Offset)),
    (SYS_pwritev, Write(0, Offset)),
    (SYS_pwritev2, Write(0, Offset)),
    (SYS_sendfile, Write(0, Position)),
    (SYS_splice, Write(2, Anywhere)),
    (SYS_copy_file_range, Write(2, PositionOrPointer)),
    (SYS_fallocate, Write(0, Anywhere)),
    // A network file system reports a lack of room only at these.
    (SYS_fsync, Write(0, Nowhere)),
    (SYS_fdatasync, Write(0, Nowhere)),
    (SYS_close, Write(0, Nowhere)),
    (SYS_read, ReadInput),
    (SYS_readv, ReadInput),
    (SYS_mount, MOUNTS),
    (SYS_umount2, MOUNTS),
    (SYS_move_mount, MOUNTS),
    (SYS_mount_setattr, MOUNTS),
    (SYS_chroot, MOUNTS),
    (SYS_pivot_root, MOUNTS),
    (SYS_setns, MOUNTS),
    (SYS_open_by_handle_at, Unsupported("opens a file by its handle")),
];

#[cfg(target_arch = "x86_64")]
const LEGACY: &[(c_long, Call)] = &[
    (SYS_open, Open(plain(0, Always), Some(1))),
    (SYS_creat, Open(plain(0, Always), None)),
    (SYS_stat, Inspect(plain(0, Always))),
    (SYS_lstat, Inspect(plain(0, Never))),
    (SYS_access, Inspect(plain(0, Always))),
    (SYS_readlink, Inspect(plain(0, Never))),
    (SYS_mkdir, Create(plain(0, Never))),
    (SYS_mknod, Create(plain(0, Never))),
    (SYS_symlink, Create(plain(1, Never))),
    (SYS_chmod, SetAttributes(plain(0, Always))),
    (SYS_chown, SetAttributes(plain(0, Always))),
    (SYS_lchown, SetAttributes(plain(0, Never))),
    (SYS_utime, SetAttributes(plain(0, Always))),
    (SYS_utimes, SetAttributes(plain(0, Always))),
    (SYS_futimesat, SetAttributes(at(0, Always))),
    (SYS_unlink, Unlink(plain(0, Never))),
    (SYS_rmdir, RemoveFolder(plain(0, Never))),
    (SYS_rename, Rename(plain(0, Never), plain(1, Never))),
    (SYS_link, Link(plain(0, Never), plain(1, Never))),
];
#[cfg(target_arch = "aarch64")]
const LEGACY: &[(c_long, Call)] = &[];

#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

fn all() -> impl Iterator<Item = (c_long, Call)> {
    COMMON.iter().chain(LEGACY).copied()
}

/// The call at which the filter has stopped. `index` is the number that the filter returned.
pub fn stopped_at(index: u64) -> Call {
    all().nth(index as usize).map_or(Unsupported("runs 32-bit code"), |(_, call)| call)
}

/// Why a program is traced, which decides the calls that the filter stops at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Observe,
    Redirect,
    Journal,
}

impl Purpose {
    fn needs(self, call: Call) -> bool {
        match call {
            Inspect(_) | List | WorkingFolder | Connect | Write(_, Nowhere) => {
                self == Purpose::Redirect
            }
            Write(..) | SetOpenFileAttributes | Bind | Unsupported(_) => self != Purpose::Observe,
            Execute(_) => self != Purpose::Journal,
            Resize | MapShared => self == Purpose::Journal,
            ReadInput => self == Purpose::Observe,
            _ => true,
        }
    }
}

/// Builds the seccomp filter. Calls that we can't follow fail with `ENOSYS`, so programs fall back
/// on older ones.
pub fn filter(purpose: Purpose) -> Vec<sock_filter> {
    let [number, architecture, first_argument, fourth_argument] = [0, 4, 16, 40];
    let statement = |code: u32, k| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let load = |offset| statement(BPF_LD | BPF_W | BPF_ABS, offset);
    let answer = |action| statement(BPF_RET | BPF_K, action);
    let skip_unless = |test, k, jf| sock_filter { jf, ..statement(BPF_JMP | test | BPF_K, k) };
    let (allow, absent) = (answer(SECCOMP_RET_ALLOW), answer(SECCOMP_RET_ERRNO | ENOSYS as u32));
    let (foreign, unfollowed) = match purpose {
        Purpose::Observe => (allow, allow),
        _ => (answer(SECCOMP_RET_TRACE | SECCOMP_RET_DATA), absent),
    };
    let is_native = sock_filter { jt: 1, ..skip_unless(BPF_JEQ, ARCHITECTURE, 0) };
    let mut filter = vec![load(architecture), is_native, foreign, load(number)];
    filter.extend([skip_unless(BPF_JGE, FIRST_UNKNOWN_CALL, 1), unfollowed]);
    filter.extend([skip_unless(BPF_JEQ, SYS_io_uring_setup as u32, 1), unfollowed]);
    filter.extend([skip_unless(BPF_JEQ, SYS_openat2 as u32, 1), absent]);
    for (index, (number, call)) in (0..).zip(all()).filter(|(_, (_, call))| purpose.needs(*call)) {
        let stop = answer(SECCOMP_RET_TRACE | index);
        let action = match call {
            ReadInput => vec![load(first_argument), skip_unless(BPF_JEQ, 0, 1), stop, allow],
            MapShared => {
                vec![
                    load(fourth_argument),
                    skip_unless(BPF_JSET, MAP_SHARED as u32, 1),
                    stop,
                    allow,
                ]
            }
            _ => vec![stop],
        };
        filter.push(skip_unless(BPF_JEQ, number as u32, action.len() as u8));
        filter.extend(action);
    }
    filter.push(allow);
    filter
}
