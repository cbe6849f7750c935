//! Results as one self-contained HTML file, and their trials as CSV.
//!
//! Each section turns a [`Folder`] into blocks of text, tables and shapes. Only the template makes
//! markup of them, and it escapes all that it is given.

mod block;
mod breakdown;
mod campaign;
mod charts;
mod combined;
mod export;
pub mod figures;
mod folder;
mod hits;
mod listing;
mod networks;
mod page;
mod sections;
pub mod simulation;
mod svg;
mod table;
pub mod units;
mod verdict;

pub use combined::{CombinedFolder, fmeda_csv, fmeda_table, parts_table};
pub use export::csv;
pub use folder::Folder;
pub use networks::Rates;
pub use page::html;
pub use table::Table;
