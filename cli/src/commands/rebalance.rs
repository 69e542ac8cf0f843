use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clap::{ArgGroup, Args};
use memshard::{Builder, Drain, DrainReport};
use memshard_ring::{Placement, Scheme};
use serde::Serialize;

use super::Outcome;
use crate::args::{PlacementArgs, parse_duration, parse_scheme};
use crate::connection::{ConnectionArgs, KeyPrefixArgs, check_reachable, closing, connect, layout};
use crate::keys::check_key;
use crate::output::Align::{Left, Right};
use crate::output::{self, Cell, Progress, Table, count};
use crate::runtime::Interrupt;

const EXAMPLES: &str = "\
Every process that writes these keys must be in the handover, prepared or switched, or else
stopped. If a writer knows only one of the two lists, this can bring old values back.

The lists, scheme, hash tag and key prefix must be the application's: a key in scope that is not
where they put it is deleted as a leftover. Try --dry-run first.
It is safe to interrupt, and to run again.

Examples:
  memshard rebalance --from @old.txt --to @new.txt --prefix shop: --dry-run
  memshard rebalance --from @old.txt --to @new.txt --prefix shop: --rate 20000
  memshard rebalance --from @all.txt --to @all.txt --scheme ketama --to-scheme ring --all-keys";

const WINDOW_PASSED: &str = "the handover's window has passed: since then, old copies are \
    deleted and not moved, because writers may no longer keep them up to date";

/// Finish a change of servers: move the keys whose owner changed, and delete leftovers
#[derive(Args)]
#[command(after_help = EXAMPLES, group = ArgGroup::new("scope").required(true))]
pub struct Rebalance {
    /// The servers before the change, as [NAME=]HOST[:PORT][:WEIGHT] with commas between them,
    /// or @FILE
    #[arg(long, value_name = "LIST", required = true)]
    from: Vec<String>,

    /// The servers after the change
    #[arg(long, value_name = "LIST", required = true)]
    to: Vec<String>,

    /// Touch only the keys that start with this (after --key-prefix, if there is one)
    #[arg(long, group = "scope")]
    prefix: Option<OsString>,

    /// Touch every key (under --key-prefix, if there is one), other applications' too
    #[arg(long, group = "scope")]
    all_keys: bool,

    #[command(flatten)]
    placement: PlacementArgs,

    /// The scheme after the change [default: the same]
    #[arg(long, value_name = "SCHEME", value_parser = parse_scheme)]
    to_scheme: Option<Scheme>,

    #[command(flatten)]
    key_prefix: KeyPrefixArgs,

    /// Move or delete at most this many keys a second [default: no limit]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,

    /// The application's handover window; after it, old copies are deleted and not moved
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_duration)]
    window: Duration,

    /// Count what would be done, and write nothing
    #[arg(long)]
    dry_run: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Serialize)]
struct Report {
    dry_run: bool,
    scanned: u64,
    skipped: u64,
    leftovers: u64,
    to_move: u64,
    moved: u64,
    window_passed: bool,
    seconds: f64,
}

impl Rebalance {
    pub async fn run(self) -> Result<Outcome> {
        let (from, to) = self.placements()?;
        let (drain, builder) = (self.drain()?, self.connection.builder()?);
        // Starting the handover starts its window, so whatever can fail early does.
        check_reachable(&builder, &[from.servers(), to.servers()].concat()).await?;
        let plain = self
            .key_prefix
            .apply(&connect(builder.clone(), &to).await?)?;

        let started = Instant::now();
        let drained = if self.dry_run {
            let progress = Progress::new();
            let preview =
                plain.preview_drain(&drain, layout(&from), |report| show(&progress, report));
            closing(&plain, preview).await?
        } else {
            plain.close().await;
            let handover = builder.handover(self.window).previous(layout(&from));
            self.carry_out(handover, &to, &drain).await?
        };
        let report = Report {
            dry_run: self.dry_run,
            scanned: drained.scanned,
            skipped: drained.skipped,
            leftovers: drained.leftovers,
            to_move: drained.to_move,
            moved: drained.moved,
            window_passed: drained.window_passed,
            seconds: started.elapsed().as_secs_f64(),
        };
        if report.window_passed {
            output::print_warning(WINDOW_PASSED);
        }
        if self.json {
            output::print_json(&report)?;
        } else {
            report.write(&mut output::stdout())?;
        }
        Ok(Outcome::Success)
    }

    fn placements(&self) -> Result<(Placement, Placement)> {
        let mut after = self.placement.clone();
        after.scheme = self.to_scheme.clone().unwrap_or(after.scheme);
        let from = self.placement.place_list(&self.from).context("--from")?;
        Ok((from, after.place_list(&self.to).context("--to")?))
    }

    fn drain(&self) -> Result<Drain> {
        let mut drain = Drain::all_keys();
        if let Some(prefix) = &self.prefix {
            check_key(prefix.as_encoded_bytes()).context("--prefix")?;
            drain = Drain::prefix(prefix.as_encoded_bytes());
        }
        Ok(match self.rate {
            Some(rate) => drain.keys_per_second(rate),
            None => drain,
        })
    }

    async fn carry_out(
        &self,
        builder: Builder,
        to: &Placement,
        drain: &Drain,
    ) -> Result<DrainReport> {
        let mut interrupt = Interrupt::listen()?;
        let client = self.key_prefix.apply(&connect(builder, to).await?)?;
        let (progress, mut moved) = (Progress::new(), 0);
        let draining = client.drain(drain, |report| {
            moved = report.moved;
            show(&progress, report);
        });
        let draining = interrupt.guard(async { Ok(draining.await?) });
        closing(&client, draining).await.map_err(|error| {
            let moved = count(moved);
            anyhow!("{error:#}; stopped after moving {moved} keys, and it is safe to run again")
        })
    }
}

fn show(progress: &Progress, report: &DrainReport) {
    let total = report.leftovers + report.to_move;
    let message = match report.done {
        0 => format!("listing: {} keys", count(report.scanned)),
        _ if report.window_passed => "the window has passed: deleting old copies".into(),
        done if done <= report.leftovers => "deleting leftovers".into(),
        done => format!(
            "moving: {} of {} keys",
            count(done - report.leftovers),
            count(report.to_move)
        ),
    };
    progress.show(report.done, total, message);
}

impl Report {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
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
        if self.dry_run {
            writeln!(out, "\nDry run: nothing was written.")
        } else {
            writeln!(out, "\nDone in {:.1} s.", self.seconds)
        }
    }
}
