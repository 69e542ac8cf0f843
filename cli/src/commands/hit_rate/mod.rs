mod experiment;
mod keys;
mod report;
mod traffic;
mod trial;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use memshard_ring::Scheme;

use self::experiment::{Case, Experiment};
use self::report::Report;
use super::Outcome;
use crate::args::parse_scheme;
use crate::connection::ConnectionArgs;
use crate::output;
use crate::runtime::allow_open_files;
use crate::testbed::Testbed;

const EXAMPLES: &str = "\
Stores keys through the client, reads them, adds servers under live traffic and reads them again:
once with a single client, and once as a rolling deploy of several.
On your own servers it uses its own key prefix, its own roster and a short TTL, deletes what it
stored, and never flushes. It ignores MEMSHARD_SERVERS and MEMSHARD_FLEET.

Examples:
  memshard hit-rate
  memshard hit-rate --servers 20 --add 1 --scheme all
  memshard hit-rate --servers cache1,cache2,cache3 --add cache4 --scheme ketama --json";

/// Enough for the most stubs, with every row's clients connected.
const OPEN_FILES: u64 = 8192;

/// Measure the hit rate and the stale reads when servers are added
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

    /// One scheme, or 'all' [default: modulo, ip-ring and ring]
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
        allow_open_files(OPEN_FILES);
        let mut testbed = Testbed::default();
        testbed
            .add(&self.servers, &self.connection)
            .await
            .context("--servers")?;
        let servers = testbed.servers().len();
        testbed
            .add(&self.add, &self.connection)
            .await
            .context("--add")?;
        let builder = testbed.builder(&self.connection).await?;
        let cases = self.cases(testbed.config().scheme);
        let experiment = Experiment::new(testbed, builder, servers, self.keys);
        let results = experiment.run(&cases).await?;

        let testbed = &experiment.testbed;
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

    /// Each scheme with a plain client. Then the last of them with handover, and in both deploys.
    fn cases(&self, configured: Option<Scheme>) -> Vec<Case> {
        let schemes = match &self.scheme.clone().or(configured.map(Choice::One)) {
            None => vec![Scheme::Modulo, Scheme::IpRing, Scheme::Ring],
            Some(Choice::All) => Scheme::BUILT_IN.iter().rev().cloned().collect(),
            Some(Choice::One(scheme)) => vec![scheme.clone()],
        };
        let case = |scheme: &Scheme, handover, deploy| Case {
            scheme: scheme.clone(),
            handover,
            deploy,
        };
        let plain = schemes.iter().map(|scheme| case(scheme, false, false));
        let others = schemes.last().into_iter().flat_map(|last| {
            [
                case(last, true, false),
                case(last, false, true),
                case(last, true, true),
            ]
        });
        plain.chain(others).collect()
    }
}
