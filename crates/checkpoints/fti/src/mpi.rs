//! A [`Team`] of MPI ranks. It calls the functions that `fti.h` has compiled against the program's
//! MPI.

use std::ffi::{c_int, c_uint};
use std::time::Duration;
use warpguard_store::Team;

/// `struct warpguard_message` of `fti.h`.
#[repr(C)]
pub struct Message {
    peer: c_int,
    len: c_int,
    bytes: *mut u8,
}

/// `struct warpguard_mpi` of `fti.h`. The first parameter of most functions is the number of a
/// team.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Mpi {
    split: extern "C" fn(c_int),
    place: extern "C" fn(c_int, &mut c_int, &mut c_int),
    largest: extern "C" fn(c_int, *mut u64, c_int),
    gather: extern "C" fn(c_int, *const u8, *mut u8, c_int),
    share: extern "C" fn(c_int, c_int, *mut u8, c_int),
    exchange: extern "C" fn(c_int, *const Message, c_int, c_int),
    end: extern "C" fn(c_int) -> !,
}

/// One of the header's two communicators.
pub struct Ranks {
    mpi: Mpi,
    team: c_int,
    /// This process's rank, and the number of ranks.
    place: [c_int; 2],
}

impl Mpi {
    fn team(self, team: c_int) -> Box<dyn Team> {
        let [mut rank, mut size] = [0; 2];
        (self.place)(team, &mut rank, &mut size);
        Box::new(Ranks { mpi: self, team, place: [rank, size] })
    }

    pub fn everyone(self) -> Box<dyn Team> {
        self.team(0)
    }

    /// Splits the ranks into heads and others, and returns the team that this rank is in.
    pub fn split(self, is_head: bool) -> Box<dyn Team> {
        (self.split)(is_head.into());
        self.team(1)
    }

    /// Ends this process. With a code other than 0, it ends the whole job.
    pub fn end(self, code: i32) -> ! {
        (self.end)(code)
    }
}

impl Team for Ranks {
    fn rank(&self) -> usize {
        self.place[0] as usize
    }

    fn size(&self) -> usize {
        self.place[1] as usize
    }

    fn all_reduce_max(&self, values: &mut [u64]) {
        (self.mpi.largest)(self.team, values.as_mut_ptr(), values.len() as c_int);
    }

    fn gather_bytes(&self, mine: &[u8], all: &mut [u8]) {
        assert_eq!(all.len(), mine.len() * self.size());
        (self.mpi.gather)(self.team, mine.as_ptr(), all.as_mut_ptr(), mine.len() as c_int);
    }

    fn broadcast_bytes(&self, root: usize, bytes: &mut [u8]) {
        (self.mpi.share)(self.team, root as c_int, bytes.as_mut_ptr(), bytes.len() as c_int);
    }

    fn exchange(&self, sends: &[(usize, &[u8])], receives: &mut [(usize, &mut [u8])]) {
        let message = |peer: usize, len: usize, bytes| Message {
            peer: peer as c_int,
            len: len as c_int,
            bytes,
        };
        let out = sends
            .iter()
            .map(|(peer, bytes)| message(*peer, bytes.len(), bytes.as_ptr().cast_mut()));
        let all: Vec<_> = out
            .chain(
                receives
                    .iter_mut()
                    .map(|(peer, bytes)| message(*peer, bytes.len(), bytes.as_mut_ptr())),
            )
            .collect();
        (self.mpi.exchange)(self.team, all.as_ptr(), sends.len() as c_int, all.len() as c_int);
    }
}

/// Waits between two polls for a message. The pause grows with the number of `tries` so far.
#[unsafe(no_mangle)]
extern "C" fn warpguard_pause(tries: c_uint) {
    match tries {
        0..100 => std::thread::yield_now(),
        100..2000 => std::thread::sleep(Duration::from_micros(20)),
        _ => std::thread::sleep(Duration::from_millis(1)),
    }
}
