//! Trials in the real program.

mod child;
mod first_run;
mod inputs;
mod judge;
mod private;
mod program;
mod relay;
mod rerun;

pub use program::{Output, Program, ProgramExit};
pub use relay::relayed_signal;
pub(crate) use rerun::{Rerun, TrialFault, gives_crashes};
