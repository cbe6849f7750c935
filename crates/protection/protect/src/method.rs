//! What a kind of protection has to provide: a [`Kind`] with its fixed properties, and a
//! [`Method`], the object that carries it out during a run.
//!
//! An *obstacle* is a reason, in words for the user, why a kernel or a launch can't be protected.

use crate::context::Context;
use crate::kernel::Kernel;
use crate::{Choice, Policy, Result};
use std::any::Any;
use std::sync::Arc;
use warpguard_recording::Op;
use warpguard_runtime::PtxLaunch;

/// The properties of a kind of protection that are known before any program runs.
pub struct Kind {
    /// How many times a launch runs when there is no fault.
    pub copies: u32,
    /// The copies of the program's memory that it needs, counting the program's own.
    pub mirrors: fn(&Policy) -> u32,
    /// Whether a plan may give it a bound, as for `range`.
    pub takes_bound: bool,
    /// Why it can protect no launch of a kernel.
    pub obstacle: fn(&Kernel, &Policy) -> Option<String>,
    /// Kinds that give the same name share one [`Method`].
    pub method: &'static str,
    /// Makes the method for one run.
    pub start: fn(&Policy) -> Box<dyn Method>,
}

/// A launch that a method is to protect.
pub struct Request<'a> {
    pub launch: PtxLaunch<'a>,
    pub kernel: &'a mut Kernel,
    pub choice: Choice,
    /// Its place among the program's launches, from 0.
    pub number: u64,
    /// For a slice, the block of the program's grid at which it starts.
    pub first_block: u64,
}

/// What a method knows about the contents of memory, at one point of a program.
pub type MethodState = Arc<dyn Any + Send + Sync>;

/// Carries out a kind of protection.
///
/// A method that is done with each launch when it returns needs only [`launch`](Self::launch). The
/// other calls are for one that keeps copies of memory, or checks results later.
pub trait Method: Send {
    /// Why it can't protect this launch.
    fn obstacle(&mut self, _context: &mut Context, _request: &mut Request) -> Option<String> {
        None
    }

    /// Runs the launch, and counts it in the summary. All other methods have been suspended.
    fn launch(&mut self, context: &mut Context, request: Request) -> Result<()>;

    /// Comes before the host changes the program's memory.
    fn before_change(&mut self, _context: &mut Context, _op: &Op<&[u8]>) -> Result<()> {
        Ok(())
    }

    /// Comes after the host has allocated, freed, written or shared memory.
    fn after_change(&mut self, _context: &mut Context, _op: &Op<&[u8]>) -> Result<()> {
        Ok(())
    }

    /// Comes before the host reads memory. Returns whether it has itself filled `data`, if there is any.
    fn before_read(
        &mut self,
        _context: &mut Context,
        _address: u64,
        _len: u64,
        _data: Option<&mut [u8]>,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Whether it has checked nothing since its latest launch.
    fn has_unchecked_launch(&self) -> bool {
        false
    }

    /// Checks and corrects all that its launches have written.
    fn check_all(&mut self, _context: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Comes before a kernel that it doesn't protect, which may read and write any memory.
    fn suspend(&mut self, context: &mut Context) -> Result<()> {
        self.check_all(context)
    }

    /// After [`suspend`](Self::suspend), does now the work that its next launch would begin with.
    fn resume(&mut self, _context: &mut Context) -> Result<()> {
        Ok(())
    }

    /// Tests the parts of the device that it relies on.
    fn self_test(&mut self, _context: &mut Context) -> Result<()> {
        Ok(())
    }

    /// The policy now chooses other kernels, and the summary has lost its rows.
    fn forget_plans(&mut self) {}

    fn save(&self) -> MethodState {
        Arc::new(())
    }

    /// `state` comes from [`save`](Self::save) of a method of the same type.
    fn restore(&mut self, _state: &MethodState) {}
}
