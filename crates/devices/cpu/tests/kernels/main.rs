//! Small kernels with known answers.

mod control;
mod faults;
mod grids;
mod memory;
mod printing;
mod programs;
mod rewritten;
mod spelling;
mod support;
mod tensor;
mod waiting;
