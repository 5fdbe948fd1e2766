//! What people read. Results go to stdout, everything else to stderr; colour only on a terminal.

mod progress;
mod result;
mod status;

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use console::style;
use sliceprof_core::printable;
use sliceprof_report::align_columns;

pub use self::progress::Progress;
pub use self::result::{Audience, print_capture, print_manifest};
pub use self::status::print_status;

/// Why a result could not be written. The command carries on, since a capture may be under way, and fails at its end.
static LOST_OUTPUT: OnceLock<String> = OnceLock::new();
static IS_UNREAD: AtomicBool = AtomicBool::new(false);

/// A line of the result.
pub fn out(line: &str) {
    record_write(writeln!(io::stdout(), "{line}"));
}

/// For whatever writes to stdout. A reader that has gone, as `head` does, is no error.
pub fn record_write(written: io::Result<()>) {
    IS_UNREAD.fetch_or(written.is_err(), Ordering::Relaxed);
    if let Some(cause) = written.err().filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
        LOST_OUTPUT.get_or_init(|| format!("cannot write the result to standard output: {cause}"));
    }
}

/// Whether a write has failed, so that there is no use in more.
pub fn is_unread() -> bool {
    IS_UNREAD.load(Ordering::Relaxed)
}

/// Clears a terminal. Elsewhere it sets a page apart from an earlier one.
pub fn turn_page(has_earlier: bool) {
    match console::Term::stdout() {
        screen if screen.is_term() => record_write(screen.clear_screen()),
        _ if has_earlier => out(""),
        _ => {}
    }
}

/// Says why, if any of the result was not written.
pub fn lost_output() -> Option<&'static str> {
    record_write(io::stdout().flush());
    LOST_OUTPUT.get().map(String::as_str)
}

pub fn json(value: &impl serde::Serialize) {
    match serde_json::to_string(value) {
        Ok(line) => out(&printable(&line)),
        Err(cause) => record_write(Err(cause.into())),
    }
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub fn error(text: &str) {
    let _ = writeln!(io::stderr(), "{} {}", style("error:").for_stderr().red().bold(), plain(text));
}

/// [`printable`], for a table's cell or a part of a styled line.
pub fn plain(text: &str) -> String {
    printable(text).into_owned()
}

/// An RFC 3339 time in UTC, without its fraction.
pub fn to_the_second(time: &str) -> String {
    format!("{}Z", printable(time.split(['.', 'Z']).next().unwrap_or(time)))
}

/// `text` as one word of a shell command.
pub fn quoted(text: &str) -> String {
    let text = plain(text);
    shlex::try_quote(&text).map_or_else(|_| text.clone(), String::from)
}

/// Prints [`align_columns`], with the headings dimmed.
pub fn table(headings: &[&str], rows: &[Vec<String>]) {
    for (index, line) in align_columns(headings, rows).iter().enumerate() {
        out(&if index == 0 { style(line).dim() } else { style(line) }.to_string());
    }
}
