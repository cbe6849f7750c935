//! Chooses the protection of each kernel.
//!
//! [`measure`] makes a [`Model`] of what protection costs, [`Model::frontier`] finds every plan that
//! no other beats, and [`search`] picks one for a [`Goal`] and has it verified.

mod costs;
mod evidence;
mod frontier;
mod goal;
mod model;
mod search;
mod summary;
mod timing;

pub use costs::{Candidates, measure};
pub use evidence::{CampaignSize, Measured, Trials, measure_before};
pub use frontier::Frontier;
pub use goal::Goal;
pub use model::{Adjacency, KernelCosts, Model, Offer, Plan};
pub use search::{Evaluator, Verified, search};
pub use summary::{CurvePoint, Summary};
pub use timing::{Spread, Timing};
