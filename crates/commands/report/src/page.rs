//! The page: each section, with a column for each folder.

use crate::block::Block;
use crate::svg;
use crate::table::Mark;
use crate::{Folder, sections};
use askama::Template;
use warpguard_error::{Error, Result};

struct Section<'a> {
    /// Empty for the verdict.
    title: &'static str,
    /// Each folder's name and blocks.
    columns: Vec<(&'a str, Vec<Block>)>,
}

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    title: String,
    folders: usize,
    sections: Vec<Section<'a>>,
}

/// The report on `folders` as one HTML page. Several folders are shown side by side.
pub fn html(folders: &[Folder]) -> Result<String> {
    let section = |(title, blocks): (_, sections::Blocks)| Section {
        title,
        columns: folders.iter().map(|folder| (&*folder.name, blocks(folder))).collect(),
    };
    let sections = sections::ALL.into_iter().map(section);
    let sections =
        sections.filter(|section| section.columns.iter().any(|column| !column.1.is_empty()));
    let overview = (folders.len() > 1)
        .then(|| Section { title: "", columns: vec![("", sections::comparison(folders))] });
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
