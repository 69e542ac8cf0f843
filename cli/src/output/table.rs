//! Aligned columns, with bars.

use std::io::{self, Write};

use anstyle::Style;
use unicode_width::UnicodeWidthStr;

use super::{ACCENT, HEADING, escape};

const BAR_COLUMNS: usize = 16;
const PARTIAL_BLOCKS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Right,
}

/// Text for a table. It is always escaped, so it may come from anywhere.
pub struct Cell {
    text: String,
    style: Style,
}

impl Cell {
    /// A bar that is full at 1.
    pub fn bar(fraction: f64) -> Self {
        Self::bar_of_width(fraction, BAR_COLUMNS)
    }

    pub fn bar_of_width(fraction: f64, columns: usize) -> Self {
        let eighths = (fraction.clamp(0.0, 1.0) * (columns * 8) as f64).round() as usize;
        Self::from("█".repeat(eighths / 8) + PARTIAL_BLOCKS[eighths % 8]).styled(ACCENT)
    }

    pub fn styled(self, style: Style) -> Self {
        Self { style, ..self }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self {
            text: escape(text.as_ref().as_bytes()).into_owned(),
            style: Style::new(),
        }
    }
}

pub struct Table {
    alignments: Vec<Align>,
    rows: Vec<Vec<Cell>>,
    /// Each with the index of the row that it precedes.
    subheadings: Vec<(usize, Cell)>,
}

impl Table {
    pub fn new(columns: &[(&str, Align)]) -> Self {
        let heading = |&(title, _): &(&str, Align)| Cell::from(title).styled(HEADING);
        Self {
            alignments: columns.iter().map(|&(_, align)| align).collect(),
            rows: vec![columns.iter().map(heading).collect()],
            subheadings: Vec::new(),
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.rows.push(cells.into_iter().collect());
    }

    /// A line above the next row, which widens no column.
    pub fn subheading(&mut self, text: &str) {
        let cell = Cell::from(text).styled(HEADING);
        self.subheadings.push((self.rows.len(), cell));
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut widths = vec![0; self.alignments.len()];
        for row in &self.rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.text.width().max(*width);
            }
        }
        for (index, row) in self.rows.iter().enumerate() {
            for (_, Cell { text, style }) in self.subheadings.iter().filter(|it| it.0 == index) {
                writeln!(out, "{style}{text}{style:#}")?;
            }
            let mut line = String::new();
            for ((Cell { text, style }, width), align) in
                row.iter().zip(&widths).zip(&self.alignments)
            {
                let padding = " ".repeat(width - text.width());
                line += &match align {
                    _ if text.is_empty() => padding,
                    Align::Left => format!("{style}{text}{style:#}{padding}"),
                    Align::Right => format!("{padding}{style}{text}{style:#}"),
                };
                line += "  ";
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
