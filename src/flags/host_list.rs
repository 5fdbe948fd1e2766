//! Lists of hosts as people type and save them: with any separator, with ranges, and from `@FILE`.

use std::fs::File;
use std::io::{self, Read};

use sliceprof_core::ApiError;

use super::expand_home;

const MAX_HOSTS: usize = 1 << 18;
const MAX_FILE_BYTES: u64 = 32 << 20;

/// One entry of a list.
pub struct Entry {
    pub text: String,
    /// Its file and line, to put before an error.
    origin: String,
}

impl Entry {
    pub fn typed(text: String) -> Self {
        Self { text, origin: String::new() }
    }

    pub fn locate(&self, error: ApiError) -> ApiError {
        ApiError { message: format!("{}{}", self.origin, error.message), ..error }
    }
}

/// The entries of all of a flag's values, in order.
pub fn read(values: &[String]) -> Result<Vec<Entry>, ApiError> {
    let mut entries = Vec::new();
    for value in values {
        let words = match value.trim().strip_prefix('@') {
            Some(path) => words_in_file(path)?,
            None => words(value).map(|word| Entry::typed(word.into())).collect(),
        };
        for word in words {
            let expanded =
                expand(&word.text, MAX_HOSTS - entries.len()).map_err(|error| word.locate(error))?;
            entries.extend(expanded.into_iter().map(|text| Entry { text, origin: word.origin.clone() }));
        }
    }
    Ok(entries)
}

fn words_in_file(path: &str) -> Result<Vec<Entry>, ApiError> {
    let refuse =
        |cause: &dyn std::fmt::Display| ApiError::invalid(format!("cannot use the hosts in {path}: {cause}"));
    let mut bytes = Vec::new();
    match path {
        "-" => io::stdin().take(MAX_FILE_BYTES).read_to_end(&mut bytes),
        _ => File::open(expand_home(path)).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes)),
    }
    .map_err(|cause| refuse(&cause))?;
    if bytes.len() as u64 == MAX_FILE_BYTES {
        return Err(refuse(&"it is far too large for a list of hosts"));
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let text = serde_json::from_str::<Vec<String>>(&text)
        .map_or_else(|_| text.replace("\r\n", "\n"), |json| json.join("\n"));
    let mut entries = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // MPI's host files say `slots=8` after a host.
        let hosts = words(line.split('#').next().unwrap_or_default()).filter(|word| !word.contains("slots="));
        entries.extend(
            hosts.map(|word| Entry { text: word.into(), origin: format!("{path}, line {number}: ") }),
        );
    }
    if entries.is_empty() {
        Err(refuse(&"it names none; write one HOST:PORT on each line"))
    } else {
        Ok(entries)
    }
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
    let too_many = || {
        ApiError::invalid(format!("{word:?} makes the list longer than {MAX_HOSTS} hosts; check its range"))
    };
    let (mut expanded, mut rest) = (vec![String::new()], word);
    while let Some(open) = rest.find(['{', '[']) {
        let (close, dots) = if rest[open..].starts_with('{') { ('}', "..") } else { (']', "-") };
        let malformed = || {
            ApiError::invalid(format!(
                "{word:?} has a bad range; write one as in host-{{0..63}}:9012 or node[01-04]:9012"
            ))
        };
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
        let join =
            |start: &String| Vec::from_iter(choices.iter().map(|choice| format!("{start}{between}{choice}")));
        (expanded, rest) = (expanded.iter().flat_map(join).collect(), after);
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
