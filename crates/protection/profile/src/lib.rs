//! Measures a recording: its time with and without protection, what its kernels do, and its energy.

mod bench;
mod energy;
mod kernels;
mod summary;
mod times;
mod vote_timer;

pub use bench::{Bench, Granularity};
pub use energy::{Energy, Meter, gpu_ids};
pub use kernels::profile;
pub use summary::{BlackBoxProfile, Bound, KernelProfile, Profile};
pub use times::{Border, Times, median_times, median_times_until};
