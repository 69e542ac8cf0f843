//! Runs the `memshard` binary as a user would.

mod locate;
mod plan;
mod usage;

use std::io::{Seek, Write};
use std::process::{Command, Output};

use tempfile::NamedTempFile;

/// The binary with these arguments, which are separated by single spaces.
fn memshard(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memshard"));
    command.args(arguments.split(' '));
    command
        .env_remove("MEMSHARD_SERVERS")
        .env_remove("CLICOLOR_FORCE");
    command
}

struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        Self {
            code: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Run {
    /// The standard output of a run that succeeded without a word of complaint.
    #[track_caller]
    fn success(self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (0, ""));
        self.stdout
    }

    #[track_caller]
    fn assert_fails(&self, code: i32, message: &str) {
        assert_eq!(self.code, code, "{}", self.stderr);
        assert!(self.stderr.contains(message), "{}", self.stderr);
    }
}

fn run(arguments: &str) -> Run {
    run_with_input(arguments, "")
}

fn run_with_input(arguments: &str, input: impl AsRef<[u8]>) -> Run {
    let input = file(input).into_file();
    memshard(arguments).stdin(input).output().unwrap().into()
}

fn file(contents: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(contents.as_ref()).unwrap();
    file.rewind().unwrap();
    file
}
