//! Lists of hosts as people type and save them: with any separator, with ranges, and from `@FILE`.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use sliceprof_core::ApiError;

use super::expand_home;

pub const MAX_HOSTS: usize = 1 << 18;
/// Of a file, and of a list with its ranges written out.
const MAX_BYTES: usize = 8 << 20;
/// A DNS name has at most 253 bytes. This leaves room for a scheme and a port.
const MAX_ENTRY_BYTES: usize = 300;
const MAX_RANGES: usize = 8;

/// One entry of a list.
pub struct Entry {
    pub text: String,
    /// Its file and line, to put before an error.
    origin: Option<(Arc<str>, usize)>,
}

impl Entry {
    pub fn typed(text: String) -> Self {
        Self { text, origin: None }
    }

    pub fn locate(&self, error: ApiError) -> ApiError {
        let Some((file, line)) = &self.origin else { return error };
        ApiError { message: format!("{file}, line {line}: {}", error.message), ..error }
    }
}

/// The entries of all of a flag's values, in order.
pub fn read(values: &[String]) -> Result<Vec<Entry>, ApiError> {
    let mut list = List::default();
    for value in values {
        match value.trim().strip_prefix('@') {
            Some(path) => list.add_file(path)?,
            None => words(value).try_for_each(|word| list.add(word, None))?,
        }
    }
    Ok(list.entries)
}

#[derive(Default)]
struct List {
    entries: Vec<Entry>,
    bytes: usize,
}

impl List {
    fn add(&mut self, word: &str, origin: Option<(Arc<str>, usize)>) -> Result<(), ApiError> {
        let place = Entry { text: String::new(), origin };
        for text in expand(word, MAX_HOSTS - self.entries.len()).map_err(|error| place.locate(error))? {
            self.bytes += text.len();
            if self.bytes > MAX_BYTES {
                return Err(place.locate(refusal(word, "makes the list longer than 8 MiB; check its range")));
            }
            self.entries.push(Entry { text, origin: place.origin.clone() });
        }
        Ok(())
    }

    fn add_file(&mut self, path: &str) -> Result<(), ApiError> {
        let refuse = |cause: &dyn std::fmt::Display| {
            ApiError::invalid(format!("cannot use the hosts in {path}: {cause}"))
        };
        let (mut bytes, limit) = (Vec::new(), MAX_BYTES as u64 + 1);
        match path {
            "-" => io::stdin().take(limit).read_to_end(&mut bytes),
            _ => File::open(expand_home(path)).and_then(|file| file.take(limit).read_to_end(&mut bytes)),
        }
        .map_err(|cause| refuse(&cause))?;
        if bytes.len() > MAX_BYTES {
            return Err(refuse(&"it is over 8 MiB, far too large for a list of hosts"));
        }
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let text = serde_json::from_str::<Vec<String>>(&text)
            .map_or_else(|_| text.replace("\r\n", "\n"), |json| json.join("\n"));
        let (file, before) = (Arc::<str>::from(path), self.entries.len());
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            // MPI's host files say `slots=8` after a host.
            let mut hosts =
                words(line.split('#').next().unwrap_or_default()).filter(|word| !word.contains("slots="));
            hosts.try_for_each(|word| self.add(word, Some((file.clone(), number))))?;
        }
        if self.entries.len() == before {
            return Err(refuse(&"it names none; write one HOST:PORT on each line"));
        }
        Ok(())
    }
}

/// Quotes no more of `word` than it takes to find it.
fn refusal(word: &str, why: &str) -> ApiError {
    let start = &word[..word.floor_char_boundary(80)];
    ApiError::invalid(format!("{start:?}{} {why}", if start.len() < word.len() { "…" } else { "" }))
}

/// A comma inside a range does not end a word. gcloud joins a list with semicolons.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut is_in_range = false;
    let ends_word = move |c: char| {
        is_in_range = matches!(c, '{' | '[') || is_in_range && !matches!(c, '}' | ']');
        !is_in_range && (matches!(c, ',' | ';') || c.is_whitespace())
    };
    text.split(ends_word).map(|word| word.trim_matches(['"', '\''])).filter(|word| !word.is_empty())
}

/// Expands the shell's `{0..63}` and `{a,b}`, and Slurm's `[01-04,07]`, to at most `room` words.
fn expand(word: &str, room: usize) -> Result<Vec<String>, ApiError> {
    let too_many =
        || refusal(word, &format!("makes the list longer than {MAX_HOSTS} hosts; check its range"));
    let too_long = || {
        refusal(
            word,
            &format!("is no host: a name has at most {MAX_ENTRY_BYTES} bytes and {MAX_RANGES} ranges"),
        )
    };
    let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
    if word.matches(['{', '[']).count() > MAX_RANGES {
        return Err(too_long());
    }
    let (mut expanded, mut rest) = (vec![String::new()], word);
    while let Some(open) = rest.find(['{', '[']) {
        let (close, dots) = if rest[open..].starts_with('{') { ('}', "..") } else { (']', "-") };
        let malformed =
            || refusal(word, "has a bad range; write one as in host-{0..63}:9012 or node[01-04]:9012");
        let (inner, after) = rest[open + 1..].split_once(close).ok_or_else(malformed)?;
        let mut choices = Vec::new();
        if inner.contains(':') {
            // An IPv6 address.
            choices.push(format!("[{inner}]"));
        } else {
            for choice in inner.split(',').map(str::trim) {
                match choice.split_once(dots) {
                    Some((first, last)) => {
                        choices.extend(numbers(first, last).ok_or_else(malformed)?.take(room + 1))
                    }
                    None => choices.push(choice.into()),
                }
                if choices.len() * expanded.len() > room {
                    return Err(too_many());
                }
            }
        }
        let between = &rest[..open];
        if longest(&expanded) + between.len() + longest(&choices) > MAX_ENTRY_BYTES {
            return Err(too_long());
        }
        let join =
            |start: &String| Vec::from_iter(choices.iter().map(|choice| format!("{start}{between}{choice}")));
        (expanded, rest) = (expanded.iter().flat_map(join).collect(), after);
    }
    if longest(&expanded) + rest.len() > MAX_ENTRY_BYTES {
        return Err(too_long());
    }
    if room == 0 { Err(too_many()) } else { Ok(expanded.into_iter().map(|start| start + rest).collect()) }
}

/// A leading zero asks for equal widths.
fn numbers(first: &str, last: &str) -> Option<impl Iterator<Item = String> + use<>> {
    let width = if first.len() > 1 && first.starts_with('0') { first.len().max(last.len()) } else { 0 };
    let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
    (first <= last && width < 16).then(|| (first..=last).map(move |number| format!("{number:0width$}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(list: &str) -> Result<String, String> {
        let entries = read(&[list.into()]).map_err(|error| error.message)?;
        Ok(Vec::from_iter(entries.into_iter().map(|entry| entry.text)).join(" "))
    }

    #[test]
    fn ranges_expand_as_in_bash_and_slurm() {
        assert_eq!(hosts("h-{9..11}:1,b:2").unwrap(), "h-9:1 h-10:1 h-11:1 b:2");
        assert_eq!(hosts("s{a,b}-{08..10}").unwrap(), "sa-08 sa-09 sa-10 sb-08 sb-09 sb-10");
        assert_eq!(
            hosts("node[01-02,07]:1;[::1]:{1..2}").unwrap(),
            "node01:1 node02:1 node07:1 [::1]:1 [::1]:2"
        );
    }

    #[test]
    fn a_bad_or_endless_range_is_refused() {
        for list in ["h{3..1}", "h{0..", "h{a..c}", "h[1-]", "h{0..4000000000}", "h{0..999}{0..999}"] {
            assert!(hosts(list).unwrap_err().contains(list), "{list}");
        }
    }
}
