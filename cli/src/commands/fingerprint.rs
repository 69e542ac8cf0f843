use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::Outcome;
use crate::args::{FleetArgs, place};
use crate::output;

const EXAMPLES: &str = "\
Examples:
  memshard fingerprint --servers cache1,cache2
  memshard fingerprint --servers @servers.txt --scheme ketama --hash-tag '{}'";

/// Print a short value that is equal for clients that are configured alike (no network)
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Fingerprint {
    #[command(flatten)]
    fleet: FleetArgs,
}

impl Fingerprint {
    pub async fn run(self) -> Result<Outcome> {
        let fingerprint = place(&self.fleet.config()?).await?.fingerprint();
        writeln!(output::stdout(), "{fingerprint}")?;
        Ok(Outcome::Success)
    }
}
