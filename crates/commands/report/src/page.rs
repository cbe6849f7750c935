//! The page: each section, with a column for each folder.

use crate::listing::Listing;
use crate::svg::{self, Chart};
use crate::table::{Mark, Table};
use crate::{Folder, sections};
use askama::Template;
use warpguard_error::{Error, Result};

pub enum Block {
    /// The sentence, and its class.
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

struct Section<'a> {
    /// Empty for the verdict.
    title: &'static str,
    /// With each folder's name.
    columns: Vec<(&'a str, Vec<Block>)>,
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    title: String,
    folders: usize,
    sections: Vec<Section<'a>>,
}

pub fn html(folders: &[Folder]) -> Result<String> {
    let section = |(title, blocks): (_, sections::Blocks)| Section {
        title,
        columns: folders.iter().map(|folder| (&*folder.name, blocks(folder))).collect(),
    };
    let sections = sections::ALL.into_iter().map(section);
    let sections = sections.filter(|own| own.columns.iter().any(|column| !column.1.is_empty()));
    let overview = (folders.len() > 1).then(|| Section {
        title: "",
        columns: vec![("", vec![Block::Table(sections::comparison(folders))])],
    });
    let sections = overview.into_iter().chain(sections).collect();
    let mut targets: Vec<String> = folders.iter().map(sections::target).collect();
    targets.dedup();
    render(&Page { title: targets.join(" · "), folders: folders.len(), sections })
}

/// A page with one column.
pub fn single(title: String, sections: Vec<(&'static str, Vec<Block>)>) -> Result<String> {
    let section = |(title, blocks)| Section { title, columns: vec![("", blocks)] };
    render(&Page { title, folders: 1, sections: sections.into_iter().map(section).collect() })
}

fn render(page: &Page) -> Result<String> {
    page.render().map_err(|error| Error::Tool(format!("the report: {error}")))
}
