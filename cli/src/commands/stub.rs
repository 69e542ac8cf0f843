use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use memshard_stub::Stub;

use super::Outcome;
use crate::args::parse_size;
use crate::output;
use crate::runtime::Interrupt;

const EXAMPLES: &str = "\
Prints the address once it accepts connections, and runs until Ctrl-C or SIGTERM.

Examples:
  memshard stub --listen 127.0.0.1:11211
  memshard stub --listen 127.0.0.1:0 --memory 256MiB --item-size 4MiB";

/// Run one stand-in for memcached, for development and tests
#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct RunStub {
    /// HOST:PORT, where port 0 picks a free one
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:11211")]
    listen: String,

    /// Evict items to stay within this size [default: 64MiB, or twice --item-size if more]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<usize>,

    /// Refuse larger items
    #[arg(long, value_name = "SIZE", default_value = "1MiB", value_parser = parse_size)]
    item_size: usize,
}

impl RunStub {
    pub async fn run(self) -> Result<Outcome> {
        ensure!(
            (1 << 10..=1 << 30).contains(&self.item_size),
            "--item-size must be from 1KiB to 1GiB"
        );
        let mut builder = Stub::builder()
            .listen(self.listen)
            .item_size_limit(self.item_size);
        if let Some(bytes) = self.memory {
            ensure!(
                bytes >= self.item_size,
                "--memory is {bytes} bytes, less than --item-size; write a unit, as in 64MiB"
            );
            builder = builder.memory_limit(bytes);
        }
        let mut interrupt = Interrupt::listen()?;
        let stub = builder.start().await?;
        output::ignore_closed_pipe(writeln!(output::stdout(), "{}", stub.address()))?;
        interrupt.wait().await;
        Ok(Outcome::Success)
    }
}
