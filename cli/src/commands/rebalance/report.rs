//! What was done, or would be, as text and as JSON.

use std::io::{self, Write};

use serde::Serialize;

use crate::output::Align::{Left, Right};
use crate::output::{Cell, Table, count};

#[derive(Serialize)]
pub struct Report {
    pub dry_run: bool,
    pub shared: bool,
    /// `--from` was in force at the start, and `--to` was not.
    pub changes_layout: bool,
    pub scanned: u64,
    pub skipped: u64,
    pub leftovers: u64,
    pub to_move: u64,
    pub moved: u64,
    pub window_passed: bool,
    pub seconds: f64,
    #[serde(skip)]
    pub only_deletes: bool,
}

impl Report {
    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let mut table = Table::new(&[("keys", Right), ("", Left)]);
        let mut row = |number, what| table.row([count(number).into(), Cell::from(what)]);
        row(self.scanned, "listed, in scope or not");
        if self.dry_run {
            row(self.leftovers, "leftovers would be deleted");
            row(self.to_move, "would be moved");
        } else {
            row(self.leftovers, "leftovers deleted");
            row(self.moved, "moved");
            let rest = self.to_move.saturating_sub(self.moved);
            row(rest, "old copies cleared without a move");
        }
        if self.skipped > 0 {
            row(self.skipped, "left alone: invalid, or without an owner");
        }
        table.write(out)?;
        writeln!(out, "\n{}", self.explanation())?;
        if self.dry_run {
            writeln!(out, "Dry run: nothing was written.")
        } else {
            writeln!(out, "Done in {:.1} s.", self.seconds)
        }
    }

    fn explanation(&self) -> &'static str {
        match (self.changes_layout, self.dry_run) {
            _ if self.only_deletes => {
                "The fleet is shared, so keys that are not on their owner are deleted and not moved."
            }
            _ if self.shared => {
                "The fleet is shared, so keys can move only while nothing writes them."
            }
            (true, true) => {
                "--to would be put in force first. If a process still has another list, nothing would change."
            }
            (true, false) => "--to is now in force.",
            (false, true) => {
                "--to is already in force. If its handover has ended, keys would be deleted and not moved."
            }
            (false, false) => "--to was already in force.",
        }
    }
}
