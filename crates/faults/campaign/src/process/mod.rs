//! Trials in the real program.

mod answered;
mod child;
mod first_run;
mod inputs;
mod judge;
mod private;
mod program;
mod relay;
mod request;
mod rerun;

pub(crate) use answered::AnswersFile;
pub use program::{Output, Program, ProgramExit};
pub use relay::relayed_signal;
pub(crate) use request::{TrialFault, gives_crashes};
pub(crate) use rerun::Rerun;
