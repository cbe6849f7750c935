//! A discrete-event model of a GPU's kernel scheduler, under policies for redundant kernels.
//!
//! The model uses no device: a [`Gpu`] and the launches of a profile go in, and a [`Simulation`]
//! comes out. Times are in nanoseconds unless a name says otherwise.

mod gpu;
mod policy;
mod scheduler;
mod simulation;

pub use gpu::{Gpu, ModelledLaunch};
pub use policy::SchedulerPolicy;
pub use simulation::{
    Class, KernelClass, PolicyResult, SchedulerFaults, Simulation, Span, simulate,
};

#[cfg(test)]
mod tests;
