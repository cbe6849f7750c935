//! The registers and memory of a thread that is stopped.

use libc::{c_int, c_long, c_uint, c_void, pid_t};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const WORD: usize = 8;
/// The bytes below the stack pointer that the program may be using.
const RED_ZONE: u64 = 128;

/// A traced thread, by its ID.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tracee(pub pid_t);

#[derive(Clone, Copy)]
pub struct Registers(libc::user_regs_struct);

#[cfg(target_arch = "x86_64")]
impl Registers {
    pub fn argument_mut(&mut self, index: usize) -> &mut u64 {
        let libc::user_regs_struct { rdi, rsi, rdx, r10, r8, r9, .. } = &mut self.0;
        [rdi, rsi, rdx, r10, r8, r9].into_iter().nth(index).expect("a call has six arguments")
    }

    pub fn result_mut(&mut self) -> &mut u64 {
        &mut self.0.rax
    }

    fn stack(&self) -> u64 {
        self.0.rsp
    }

    /// Whether the thread has stopped at a call's entry and not at its exit. This is also true at
    /// the exit of a call that failed with `ENOSYS`.
    pub fn is_at_entry(&self) -> bool {
        self.result() == -i64::from(libc::ENOSYS)
    }

    fn cancel_call(&mut self, _: Tracee) -> io::Result<()> {
        self.0.orig_rax = u64::MAX;
        Ok(())
    }
}

#[cfg(target_arch = "aarch64")]
impl Registers {
    pub fn argument_mut(&mut self, index: usize) -> &mut u64 {
        &mut self.0.regs[index]
    }

    pub fn result_mut(&mut self) -> &mut u64 {
        &mut self.0.regs[0]
    }

    fn stack(&self) -> u64 {
        self.0.sp
    }

    pub fn is_at_entry(&self) -> bool {
        self.0.regs[7] == 0
    }

    fn cancel_call(&mut self, tracee: Tracee) -> io::Result<()> {
        const NT_ARM_SYSTEM_CALL: c_int = 0x404;
        tracee.transfer(libc::PTRACE_SETREGSET, NT_ARM_SYSTEM_CALL, &mut -1i32)
    }
}

impl Registers {
    pub fn argument(mut self, index: usize) -> u64 {
        *self.argument_mut(index)
    }

    /// An argument that is an `int` in C.
    pub fn int(self, index: usize) -> c_int {
        self.argument(index) as c_int
    }

    /// The call's result, which is the negated `errno` if it failed.
    pub fn result(mut self) -> i64 {
        *self.result_mut() as i64
    }

    /// The end of the part of the stack that is free.
    pub fn free_stack(&self) -> u64 {
        self.stack() - RED_ZONE
    }
}

fn checked(result: c_long) -> io::Result<()> {
    if result == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl Tracee {
    /// Makes a `ptrace` request whose last argument is a number.
    pub fn request(self, request: c_uint, address: u64, value: u64) -> io::Result<()> {
        // SAFETY: such a request touches none of our memory.
        checked(unsafe { libc::ptrace(request, self.0, address, value) })
    }

    /// Makes a `ptrace` request that fills a `T`, in which any bits must be valid.
    fn fetch<T>(self, request: c_uint, address: u64) -> io::Result<T> {
        // SAFETY: callers ask for integers and C structs, of the type that the request writes. Unlike
        // glibc's wrapper, the system call itself also stores the word of `PTRACE_PEEKDATA`.
        unsafe {
            let (mut value, pid) = (std::mem::zeroed::<T>(), c_long::from(self.0));
            let request = c_long::from(request);
            checked(libc::syscall(libc::SYS_ptrace, request, pid, address, &raw mut value))?;
            Ok(value)
        }
    }

    /// Makes a `ptrace` request that reads or writes a register set.
    fn transfer<T>(self, request: c_uint, set: c_int, value: &mut T) -> io::Result<()> {
        let iov_base = std::ptr::from_mut(value).cast::<c_void>();
        let mut vector = libc::iovec { iov_base, iov_len: size_of::<T>() };
        // SAFETY: the kernel stays within the vector, which covers a struct of integers.
        checked(unsafe { libc::ptrace(request, self.0, c_long::from(set), &raw mut vector) })
    }

    pub fn event_message(self) -> io::Result<u64> {
        self.fetch(libc::PTRACE_GETEVENTMSG, 0)
    }

    /// The signal that the thread is about to receive. This fails if it has stopped with its
    /// process group instead.
    pub fn signal_info(self) -> io::Result<libc::siginfo_t> {
        self.fetch(libc::PTRACE_GETSIGINFO, 0)
    }

    pub fn registers(self) -> io::Result<Registers> {
        // SAFETY: all-zero is a valid struct of integers.
        let mut registers = unsafe { std::mem::zeroed() };
        self.transfer(libc::PTRACE_GETREGSET, libc::NT_PRSTATUS, &mut registers)?;
        Ok(Registers(registers))
    }

    pub fn set_registers(self, mut registers: Registers) -> io::Result<()> {
        self.transfer(libc::PTRACE_SETREGSET, libc::NT_PRSTATUS, &mut registers.0)
    }

    /// Skips the call at which the thread has stopped, and makes it return `result`.
    pub fn answer(self, mut registers: Registers, result: i64) -> io::Result<()> {
        registers.cancel_call(self)?;
        *registers.result_mut() = result as u64;
        self.set_registers(registers)
    }

    fn word(self, address: u64) -> io::Result<[u8; WORD]> {
        self.fetch(libc::PTRACE_PEEKDATA, address)
            .map_err(|_| io::Error::from_raw_os_error(libc::EFAULT))
    }

    /// The thread's memory from `address` on. It is read in aligned words, so no page is touched
    /// that holds none of the bytes.
    fn bytes(self, address: u64) -> impl Iterator<Item = io::Result<u8>> {
        let mut word = None;
        (address..u64::MAX).map(move |at| {
            let offset = at as usize % WORD;
            let known = word.filter(|_| offset != 0);
            let whole = known.map_or_else(|| self.word(at - offset as u64), Ok)?;
            Ok(word.insert(whole)[offset])
        })
    }

    pub fn read(self, address: u64, len: usize) -> io::Result<Vec<u8>> {
        self.bytes(address).take(len).collect()
    }

    /// Reads a path, without its final NUL.
    pub fn read_string(self, address: u64) -> io::Result<Vec<u8>> {
        let bytes = self.bytes(address).take_while(|byte| !matches!(byte, Ok(0)));
        bytes.take(libc::PATH_MAX as usize).collect()
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> io::Result<()> {
        for (at, part) in (address..).step_by(WORD).zip(bytes.chunks(WORD)) {
            let mut word = if part.len() < WORD { self.word(at)? } else { [0; WORD] };
            word[..part.len()].copy_from_slice(part);
            self.request(libc::PTRACE_POKEDATA, at, u64::from_ne_bytes(word))?;
        }
        Ok(())
    }

    /// The thread's folder in `/proc`.
    pub fn proc(self) -> PathBuf {
        format!("/proc/{}", self.0).into()
    }

    /// The path of an open file, or of the working folder for `AT_FDCWD`.
    pub fn path_of(self, descriptor: c_int) -> io::Result<PathBuf> {
        let link = match descriptor {
            libc::AT_FDCWD => self.proc().join("cwd"),
            _ => self.proc().join(format!("fd/{descriptor}")),
        };
        link.read_link().map_err(|_| io::Error::from_raw_os_error(libc::EBADF))
    }

    /// A descriptor's position and flags.
    pub fn position_and_flags(self, descriptor: c_int) -> Option<(u64, c_int)> {
        let text =
            std::fs::read_to_string(self.proc().join(format!("fdinfo/{descriptor}"))).ok()?;
        let field = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        Some((field("pos:")?.parse().ok()?, c_int::from_str_radix(field("flags:")?, 8).ok()?))
    }

    /// Whether the address is mapped to a byte of a file in `folder`, and not beyond that file's end.
    pub fn maps_file_in(self, address: u64, folder: &Path) -> bool {
        let maps = std::fs::read(self.proc().join("maps")).unwrap_or_default();
        let holds = |line: &str| {
            let hex = |text| u64::from_str_radix(text, 16).ok();
            let mut fields = line.split(' ');
            let (start, end) = fields.next()?.split_once('-')?;
            let (start, end, offset) = (hex(start)?, hex(end)?, hex(fields.nth(1)?)?);
            let file = Path::new(&line[line.find('/')?..]);
            // A file that was removed has no length that we could look up.
            let len = file.metadata().map_or(u64::MAX, |data| data.size());
            let is_inside = (start..end).contains(&address) && address - start + offset < len;
            Some(is_inside && file.starts_with(folder))
        };
        String::from_utf8_lossy(&maps).lines().any(|line| holds(line) == Some(true))
    }
}
