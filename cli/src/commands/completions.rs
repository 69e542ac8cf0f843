use std::io::{self, Write};

use anyhow::Result;
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Outcome;
use crate::Cli;

const EXAMPLES: &str = "\
Examples:
  source <(memshard completions bash)
  memshard completions fish > ~/.config/fish/completions/memshard.fish";

/// Print a completion script for a shell
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Completions {
    /// The shell that will read the script
    shell: Shell,
}

impl Completions {
    pub fn run(self) -> Result<Outcome> {
        // `generate` panics when a write fails, as it does on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "memshard", &mut script);
        io::stdout().write_all(&script)?;
        Ok(Outcome::Success)
    }
}
