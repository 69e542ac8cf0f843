//! The results, as text and as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::output::Align::{Left, Right};
use crate::output::{ACCENT, BAD, Cell, GOOD, HEADING, Table, count};

/// What the names and the two bars may take of a line of 88 columns.
const FREE_COLUMNS: usize = 44;
const MAX_BAR_COLUMNS: usize = 12;

#[derive(Serialize)]
pub struct Report {
    pub servers: usize,
    pub added: usize,
    pub stubs: usize,
    pub keys: u32,
    pub results: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub scheme: String,
    pub handover: bool,
    pub before: f64,
    pub after: f64,
    pub moved: f64,
    pub ideal_moved: f64,
    pub busiest_share: f64,
    pub ideal_busiest_share: f64,
}

pub fn label(scheme: &str, handover: bool) -> String {
    format!("{scheme}{}", if handover { " + handover" } else { "" })
}

impl Report {
    pub fn write(&self, servers: &str, out: &mut impl Write) -> io::Result<()> {
        let (total, keys) = (self.servers + self.added, count(self.keys.into()));
        writeln!(
            out,
            "{HEADING}Hit rate when {servers} grow to {total}{HEADING:#} ({keys} keys, every value checked)\n"
        )?;
        self.table().write(out)?;
        let Some(row) = self.results.first() else {
            return Ok(());
        };
        writeln!(
            out,
            "\nmoved: keys that changed server (ideal {})\n\
             busiest: the largest share of keys on one server afterwards (ideal {})",
            tenths(row.ideal_moved),
            tenths(row.ideal_busiest_share)
        )
    }

    fn table(&self) -> Table {
        let name = |row: &Row| label(&row.scheme, row.handover);
        let longest = self.results.iter().map(|row| name(row).len()).max();
        let bar_columns =
            (FREE_COLUMNS.saturating_sub(longest.unwrap_or(0)) / 2).min(MAX_BAR_COLUMNS);
        let mut table = Table::new(&[
            ("scheme", Left),
            ("before", Right),
            ("", Left),
            ("after", Right),
            ("", Left),
            ("moved", Right),
            ("busiest", Right),
        ]);
        for row in &self.results {
            let style = match row.after {
                0.999.. => GOOD,
                0.5.. => ACCENT,
                _ => BAD,
            };
            table.row([
                name(row).into(),
                rate(row.before).into(),
                Cell::bar_of_width(row.before, bar_columns),
                Cell::from(rate(row.after)).styled(style.bold()),
                Cell::bar_of_width(row.after, bar_columns).styled(style),
                tenths(row.moved).into(),
                tenths(row.busiest_share).into(),
            ]);
        }
        table
    }
}

fn tenths(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

/// A single miss keeps a rate from being rounded up to 100%.
fn rate(fraction: f64) -> String {
    tenths(if fraction < 1.0 {
        fraction.min(0.999)
    } else {
        fraction
    })
}
