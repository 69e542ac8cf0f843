//! Everything that reaches the terminal goes through here.

mod table;

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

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
    let style = BAD.bold();
    let message = message.to_string();
    let message = escape(message.as_bytes());
    // There is nowhere left to report a failure of this.
    let _ = writeln!(anstream::stderr(), "{style}error:{style:#} {message}");
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    serde_json::to_writer_pretty(&mut out, value)?;
    writeln!(out)?;
    out.flush()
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
