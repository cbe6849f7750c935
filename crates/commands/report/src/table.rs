//! Tables, for the page and for the terminal.

use crate::units;
use warpguard_fault::Outcome;
use warpguard_results::{Counts, Rate, percent};

/// The most rows of a table that the page shows.
const MAX_ROWS: usize = 300;
/// The most characters in a cell.
const MAX_CELL_CHARS: usize = 600;

#[derive(Default)]
pub struct Table {
    pub(crate) heads: Vec<String>,
    pub(crate) rows: Vec<Vec<Cell>>,
    /// A last row of totals, which stays in place when the table is sorted.
    pub(crate) total: Vec<Cell>,
}

#[derive(Clone, Default)]
pub(crate) struct Cell {
    pub text: String,
    /// The value that the cell sorts by, if it is a number.
    pub value: Option<f64>,
    pub mark: Option<Mark>,
}

/// A small picture in a cell. Places are percentages of its width.
#[derive(Clone)]
pub(crate) enum Mark {
    Interval {
        estimate: f64,
        low: f64,
        high: f64,
    },
    /// Each outcome's name and share.
    Stack(Vec<(&'static str, f64)>),
}

impl Cell {
    pub fn text(text: impl ToString) -> Cell {
        let mut text = text.to_string();
        if let Some((cut, _)) = text.char_indices().nth(MAX_CELL_CHARS) {
            text.replace_range(cut.., "…");
        }
        Cell { text, ..Cell::default() }
    }

    pub fn number(value: f64, text: String) -> Cell {
        Cell { text, value: Some(value), mark: None }
    }

    pub fn absent() -> Cell {
        Cell::number(-1.0, "-".into())
    }

    pub fn count(value: u64) -> Cell {
        Cell::number(value as f64, units::count(value))
    }

    pub fn time(nanos: u64) -> Cell {
        Cell::number(nanos as f64, units::time(nanos))
    }

    pub fn bytes(count: u64) -> Cell {
        Cell::number(count as f64, units::bytes(count))
    }

    pub fn share(share: f64) -> Cell {
        Cell::number(share, percent(share))
    }

    /// Two cells: the estimate, and its interval as text. If the estimate is above 0, that is a picture too.
    pub fn rate(rate: &Rate, trials: u64) -> [Cell; 2] {
        let Rate { estimate, low, high } = *rate;
        let mark =
            Mark::Interval { estimate: 100.0 * estimate, low: 100.0 * low, high: 100.0 * high };
        let interval = Cell::number(high, rate.interval());
        match trials {
            0 => [Cell::absent(), Cell::absent()],
            _ => {
                [Cell::share(estimate), Cell { mark: (estimate > 0.0).then_some(mark), ..interval }]
            }
        }
    }

    /// A bar that shows the share of each outcome.
    pub fn stack(counts: &Counts) -> Cell {
        let share =
            |outcome: Outcome| 100.0 * counts[outcome] as f64 / counts.total().max(1) as f64;
        let parts = Outcome::ALL
            .into_iter()
            .filter(|outcome| counts[*outcome] > 0)
            .map(|outcome| (outcome.name(), share(outcome)));
        Cell {
            mark: Some(Mark::Stack(parts.collect())),
            ..Cell::number(share(Outcome::Masked), String::new())
        }
    }
}

impl Table {
    pub(crate) fn new<'a>(
        heads: impl IntoIterator<Item = &'a str>,
        rows: impl IntoIterator<Item = Vec<Cell>>,
    ) -> Table {
        Table {
            heads: heads.into_iter().map(String::from).collect(),
            rows: rows.into_iter().collect(),
            total: Vec::new(),
        }
    }

    /// The heads, and then each row.
    pub fn texts(&self) -> Vec<Vec<String>> {
        let rows = self.rows.iter().map(|row| row.iter().map(|cell| cell.text.clone()).collect());
        std::iter::once(self.heads.clone()).chain(rows).collect()
    }

    pub(crate) fn shown(&self) -> &[Vec<Cell>] {
        &self.rows[..self.rows.len().min(MAX_ROWS)]
    }

    pub(crate) fn is_numeric(&self, column: &usize) -> bool {
        self.rows.first().is_some_and(|row| row[*column].value.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_in_a_table_holds_the_true_one() {
        // No corruption in 100 trials leaves an upper end of 3.62%.
        let cells = Cell::rate(&Rate::of(0, 100), 100);
        assert_eq!(cells.map(|cell| cell.text), ["0.0%", "0.0% to 3.7%"]);
    }
}
