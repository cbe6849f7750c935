//! The pieces that a section of the page is made of. The template turns each into markup.

use crate::listing::Listing;
use crate::svg::Chart;
use crate::table::Table;

pub enum Block {
    /// The sentence, and its CSS class.
    Verdict(String, &'static str),
    /// Large numbers, each with its name and a remark.
    Figures(Vec<[String; 3]>),
    Heading(String),
    Text(String),
    Remark(String),
    /// The outcomes that a table's bars show.
    Legend(Vec<&'static str>),
    Table(Table),
    Charts(Vec<Chart>),
    Listing(Listing),
    Facts(Vec<(String, String)>),
    Command(String),
}
