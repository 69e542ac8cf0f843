mod report;
mod trial;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use memshard_ring::Scheme;

use self::report::Report;
use self::trial::Experiment;
use super::Outcome;
use crate::args::parse_scheme;
use crate::connection::ConnectionArgs;
use crate::output::{self, Progress};
use crate::runtime::Interrupt;
use crate::testbed::Testbed;

const EXAMPLES: &str = "\
Stores keys through the client, reads them, adds servers and reads them again.
On your own servers it uses its own key prefix and a short TTL, deletes what it stored, and
never flushes. It ignores MEMSHARD_SERVERS.

Examples:
  memshard hit-rate
  memshard hit-rate --servers 20 --add 1 --scheme all
  memshard hit-rate --servers cache1,cache2,cache3 --add cache4 --scheme ketama --json";

/// Measure the hit rate before and after servers are added
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct HitRate {
    /// The servers to start with: a number of in-process stubs, a list, or @FILE
    #[arg(short, long, value_name = "N|LIST", default_value = "8")]
    servers: String,

    /// The servers to add, written the same way
    #[arg(long, value_name = "N|LIST", default_value = "2")]
    add: String,

    /// How many keys to store
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = value_parser!(u32).range(1..=5_000_000))]
    keys: u32,

    /// One scheme, without and with handover, or 'all' [default: modulo, ip-ring and ring]
    #[arg(long, value_name = "SCHEME|all", value_parser = parse_choice)]
    scheme: Option<Choice>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Clone)]
enum Choice {
    All,
    One(Scheme),
}

fn parse_choice(text: &str) -> Result<Choice, String> {
    if text.eq_ignore_ascii_case("all") {
        return Ok(Choice::All);
    }
    parse_scheme(text).map(Choice::One)
}

impl HitRate {
    pub async fn run(self) -> Result<Outcome> {
        let mut testbed = Testbed::default();
        testbed.add(&self.servers).await.context("--servers")?;
        let servers = testbed.servers().len();
        testbed.add(&self.add).await.context("--add")?;
        let experiment = Experiment {
            builder: testbed.builder(&self.connection).await?,
            prefix: testbed.key_prefix("hit-rate"),
            testbed: &testbed,
            servers,
            keys: self.keys,
        };

        let (mut interrupt, progress) = (Interrupt::listen()?, Progress::new());
        let (rows, mut results) = (self.rows(), Vec::new());
        for (done, (scheme, handover)) in (0..).zip(&rows) {
            let show = |fraction: f64, step: &str| {
                let message = format!("{}: {step}", report::label(scheme.name(), *handover));
                let done = done * 100 + (fraction * 100.0) as u64;
                progress.show(done, rows.len() as u64 * 100, message);
            };
            results.push(
                experiment
                    .run(scheme, *handover, &mut interrupt, &show)
                    .await?,
            );
        }
        drop(progress);

        let report = Report {
            servers,
            added: testbed.servers().len() - servers,
            stubs: testbed.stub_count(),
            keys: self.keys,
            results,
        };
        if self.json {
            output::print_json(&report)?;
        } else {
            report.write(&testbed.describe(servers), &mut output::stdout())?;
        }
        Ok(Outcome::Success)
    }

    /// Each scheme without handover, and then the last of them with it.
    fn rows(&self) -> Vec<(Scheme, bool)> {
        let schemes = match &self.scheme {
            None => vec![Scheme::Modulo, Scheme::IpRing, Scheme::Ring],
            Some(Choice::All) => Scheme::BUILT_IN.iter().rev().cloned().collect(),
            Some(Choice::One(scheme)) => vec![scheme.clone()],
        };
        let with_handover = schemes.last().map(|scheme| (scheme.clone(), true));
        let plain = schemes.into_iter().map(|scheme| (scheme, false));
        plain.chain(with_handover).collect()
    }
}
