//! Whole programs under the shims. The ignored tests need a GPU.

mod covered;
mod endings;
mod harness;
mod inspection;
mod replay;
mod uncovered;
