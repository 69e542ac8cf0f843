//! Everything that reaches the terminal goes through here.

mod progress;
mod table;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use serde::Serialize;

pub use self::progress::Progress;
pub use self::table::{Align, Cell, Table};

pub const HEADING: Style = Style::new().bold();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const ACCENT: Style = AnsiColor::Cyan.on_default();

/// Standard output for text. Styles are dropped unless it is a terminal that wants them.
pub fn stdout() -> impl Write {
    anstream::stdout().lock()
}

pub fn print_error(message: impl Display) {
    print_labelled("error", BAD.bold(), message);
}

pub fn print_warning(message: impl Display) {
    print_labelled("warning", AnsiColor::Yellow.on_default().bold(), message);
}

fn print_labelled(label: &str, style: Style, message: impl Display) {
    let message = message.to_string();
    let message = escape(message.as_bytes());
    // There is nowhere left to report a failure of this.
    let _ = writeln!(anstream::stderr(), "{style}{label}:{style:#} {message}");
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
}

/// For a check, whose failure a closed pipe must not turn into a success.
pub fn ignore_closed_pipe(printed: io::Result<()>) -> io::Result<()> {
    match printed {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed,
    }
}

/// Text that is safe on a terminal: control characters and invalid UTF-8 become `\xNN`.
pub fn escape(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes)
        && !text.contains(char::is_control)
    {
        return text.into();
    }
    let hex = |bytes: &[u8]| -> String { bytes.iter().map(|b| format!("\\x{b:02x}")).collect() };
    let mut escaped = String::new();
    for chunk in bytes.utf8_chunks() {
        for c in chunk.valid().chars() {
            if c.is_control() {
                escaped += &hex(c.to_string().as_bytes());
            } else {
                escaped.push(c);
            }
        }
        escaped += &hex(chunk.invalid());
    }
    escaped.into()
}

pub fn percent(fraction: f64) -> String {
    format!("{:.2}%", fraction * 100.0)
}

/// A number with commas between its thousands.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}

pub fn latency(micros: f64) -> String {
    if micros < 1000.0 {
        format!("{micros:.0} µs")
    } else {
        format!("{:.1} ms", micros / 1000.0)
    }
}
