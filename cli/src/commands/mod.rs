//! One module for each command.

mod completions;
mod fingerprint;
mod locate;
mod plan;

use anyhow::Result;
use clap::Subcommand;
use memshard_ring::Server;

/// How a command that did its job ended. A failure is an error instead.
pub enum Outcome {
    Success,
    /// A miss, or a check that did not pass.
    Negative,
}

#[derive(Subcommand)]
pub enum Command {
    Locate(locate::Locate),
    Plan(plan::PlanChange),
    Fingerprint(fingerprint::Fingerprint),
    Completions(completions::Completions),
}

impl Command {
    pub fn run(self) -> Result<Outcome> {
        match self {
            Command::Locate(command) => command.run(),
            Command::Plan(command) => command.run(),
            Command::Fingerprint(command) => command.run(),
            Command::Completions(command) => command.run(),
        }
    }
}

/// A server's `host:port`, or those of all its endpoints with `|` between them.
fn addresses(server: &Server) -> String {
    let endpoints = server.endpoints().iter();
    let addresses: Vec<_> = endpoints.map(|e| e.address.to_string()).collect();
    addresses.join("|")
}
