//! What people read. Results go to stdout, everything else to stderr; colour only on a terminal.

mod progress;
mod result;

use std::io::{self, Write};
use std::sync::OnceLock;

use console::{Alignment, measure_text_width, pad_str, style};

pub use self::progress::Progress;
pub use self::result::{Audience, print_capture, print_manifest};

/// Why a result could not be written. The command carries on, since a capture may be under way, and fails at its end.
static LOST_OUTPUT: OnceLock<String> = OnceLock::new();

/// A line of the result.
pub fn out(line: &str) {
    record_write(writeln!(io::stdout(), "{line}"));
}

/// For whatever writes to stdout. A reader that has gone, as `head` does, is no error.
pub fn record_write(written: io::Result<()>) {
    if let Some(cause) = written.err().filter(|cause| cause.kind() != io::ErrorKind::BrokenPipe) {
        LOST_OUTPUT.get_or_init(|| format!("cannot write the result to standard output: {cause}"));
    }
}

/// Says why, if any of the result was not written.
pub fn lost_output() -> Option<&'static str> {
    record_write(io::stdout().flush());
    LOST_OUTPUT.get().map(String::as_str)
}

pub fn json(value: &impl serde::Serialize) {
    match serde_json::to_string(value) {
        Ok(line) => out(&line),
        Err(cause) => record_write(Err(cause.into())),
    }
}

pub fn note(text: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(text));
}

pub fn error(text: &str) {
    let _ = writeln!(io::stderr(), "{} {}", style("error:").for_stderr().red().bold(), plain(text));
}

/// Text from servers and traces, made unable to steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// An RFC 3339 time in UTC, without its fraction.
pub fn to_the_second(time: &str) -> String {
    format!("{}Z", time.split(['.', 'Z']).next().unwrap_or(time))
}

/// `text` as one word of a shell command.
pub fn quoted(text: &str) -> String {
    let text = plain(text);
    shlex::try_quote(&text).map_or_else(|_| text.clone(), String::from)
}

/// Prints aligned columns. A heading that starts with `>` aligns its column to the right.
pub fn table(headings: &[&str], rows: &[Vec<String>]) {
    let titles =
        headings.iter().map(|heading| style(heading.trim_start_matches('>')).dim().to_string()).collect();
    let rows: Vec<&Vec<String>> = [&titles].into_iter().chain(rows).collect();
    let width = |column| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell: &String| measure_text_width(cell)).max()
    };
    let widths: Vec<_> = (0..headings.len()).map(|column| width(column).unwrap_or(0)).collect();
    for row in rows {
        let cells = row.iter().zip(headings).zip(&widths).map(|((cell, heading), width)| {
            pad_str(
                cell,
                *width,
                if heading.starts_with('>') { Alignment::Right } else { Alignment::Left },
                None,
            )
        });
        out(cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}
