//! A discrete-event model of a GPU's kernel scheduler, under policies for redundant kernels.
//!
//! It knows no device: a [`Gpu`] and the [`Launch`]es of a profile go in, and a [`Simulation`] comes
//! out. Times are in nanoseconds unless a name says otherwise.

mod gpu;
mod policy;
mod scheduler;
mod simulation;

pub use gpu::{Gpu, Launch};
pub use policy::Policy;
pub use simulation::{Class, KernelClass, Outcome, SchedulerFaults, Simulation, Span, simulate};

#[cfg(test)]
mod tests;
