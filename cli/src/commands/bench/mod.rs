mod load;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};
use memshard::Ttl;
use serde::Serialize;
use tokio::task::JoinSet;

use self::load::{Figures, Operation, Workload};
use super::Outcome;
use crate::args::{PlacementArgs, parse_duration, parse_size};
use crate::connection::{ConnectionArgs, closing, connect};
use crate::output::Align::{Left, Right};
use crate::output::{self, Cell, HEADING, Progress, Table, count, latency};
use crate::runtime::Interrupt;
use crate::testbed::Testbed;

const EXAMPLES: &str = "\
Runs sets and then gets, as fast as the callers can, and checks every value that it reads.
On your own servers it uses its own key prefix and a short TTL, deletes what it stored, and
never flushes. It ignores MEMSHARD_SERVERS.

Examples:
  memshard bench
  memshard bench --servers cache1,cache2 --callers 256 --value-size 4KiB --duration 10s";

const MAX_DURATION: Duration = Duration::from_secs(600);
const MAX_TOTAL_BYTES: usize = 512 << 20;
/// How long the keys outlive the run, should it be killed.
const SPARE_LIFETIME: Duration = Duration::from_secs(120);

/// Measure the throughput and latency of sharded sets and gets
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Bench {
    /// A number of in-process stubs, a list of servers, or @FILE
    #[arg(short, long, value_name = "N|LIST", default_value = "4")]
    servers: String,

    #[command(flatten)]
    placement: PlacementArgs,

    /// How many calls are in flight at a time
    #[arg(long, value_name = "N", default_value_t = 64)]
    #[arg(value_parser = value_parser!(u32).range(1..=4096))]
    callers: u32,

    /// How many different keys to use
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(u32).range(1..=1_000_000))]
    keys: u32,

    /// The size of each value
    #[arg(long, value_name = "SIZE", default_value = "100", value_parser = parse_size)]
    value_size: usize,

    /// How long to run the sets, and then the gets
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = parse_duration)]
    duration: Duration,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Serialize)]
struct Report {
    servers: usize,
    stubs: usize,
    callers: u32,
    keys: u32,
    value_size: usize,
    results: Vec<Figures>,
}

impl Bench {
    pub async fn run(self) -> Result<Outcome> {
        ensure!(
            self.duration <= MAX_DURATION,
            "--duration is limited to 10m"
        );
        ensure!(
            self.value_size.saturating_mul(self.keys as usize) <= MAX_TOTAL_BYTES,
            "--keys times --value-size is limited to 512MiB"
        );
        let mut testbed = Testbed::default();
        testbed
            .add(&self.servers, &self.connection)
            .await
            .context("--servers")?;
        let config = self.placement.apply(testbed.config());
        let placement = testbed.placement(&config.scheme.unwrap_or_default())?;
        let placement = placement.with_hash_tag(config.hash_tag);
        // Shared, so that it neither starts a roster nor takes part in an application's.
        let builder = testbed.builder(&self.connection).await?.shared(true);
        let client = connect(builder, &placement).await?;
        let workload = Workload::new(
            client.with_prefix(testbed.key_prefix("bench"))?,
            self.keys,
            self.value_size,
            Ttl::from(self.duration * 2 + SPARE_LIFETIME),
        );
        let report = Report {
            servers: testbed.servers().len(),
            stubs: testbed.stub_count(),
            callers: self.callers,
            keys: self.keys,
            value_size: self.value_size,
            results: closing(&client, self.measure(Arc::new(workload))).await?,
        };
        if self.json {
            output::print_json(&report)?;
        } else {
            report.write(&testbed.describe(report.servers), &mut output::stdout())?;
        }
        Ok(Outcome::Success)
    }

    async fn measure(&self, workload: Arc<Workload>) -> Result<Vec<Figures>> {
        let (progress, mut tasks) = (Progress::new(), JoinSet::new());
        let phases = async {
            progress.show(0, 1, "storing the keys");
            workload.store_all().await?;
            let mut results = Vec::new();
            for operation in [Operation::Set, Operation::Get] {
                let phase = workload.run(
                    operation,
                    self.callers,
                    self.duration,
                    &mut tasks,
                    &progress,
                );
                results.push(phase.await?);
            }
            Ok(results)
        };
        let results = Interrupt::listen()?.guard(phases).await;
        // A caller that is still running could store a key again after its delete.
        tasks.shutdown().await;
        let deleted = workload.delete_all().await;
        results.and_then(|results| deleted.map(|()| results))
    }
}

impl Report {
    fn write(&self, servers: &str, out: &mut impl Write) -> io::Result<()> {
        writeln!(
            out,
            "{HEADING}{servers}{HEADING:#}, {} callers, {} keys, values of {} bytes\n",
            self.callers,
            count(self.keys.into()),
            count(self.value_size as u64)
        )?;
        let figures = [
            "calls", "a second", "misses", "p50", "p90", "p99", "p99.9", "max",
        ];
        let columns = [&[("", Left)][..], &figures.map(|title| (title, Right))].concat();
        let mut table = Table::new(&columns);
        for row in &self.results {
            let counts = [row.calls, row.per_second.round() as u64, row.misses].map(count);
            let times = [row.p50_us, row.p90_us, row.p99_us, row.p999_us, row.max_us].map(latency);
            let cells = counts.into_iter().chain(times).map(Cell::from);
            table.row([row.operation.into()].into_iter().chain(cells));
        }
        table.write(out)?;
        if self.stubs > 0 {
            writeln!(
                out,
                "\nThe stubs share this process's cores with the client."
            )?;
        }
        Ok(())
    }
}
