//! Names that end up in file names, keys and logs.

use std::collections::HashSet;

use crate::ApiError;

/// XProf accepts 128 characters; this leaves room for a suffix that tells twins apart.
const MAX_HOST_NAME: usize = 116;

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

/// Accepts a name that is safe as a file name, a store key and an XProf host.
pub fn check_name(what: &str, name: &str) -> Result<(), ApiError> {
    if (1..=128).contains(&name.len()) && name.chars().all(is_plain) && !name.starts_with('.') {
        return Ok(());
    }
    Err(ApiError::invalid(format!(
        "{what} {name:?} is not usable; give 1 to 128 letters, digits, '.', '_' or '-', not starting with '.'"
    )))
}

/// The nearest name that XProf accepts as a host.
pub fn safe_host_name(text: &str) -> String {
    let kept = text.chars().filter(|c| !matches!(c, '[' | ']')).take(MAX_HOST_NAME);
    let name: String = kept.map(|c| if is_plain(c) { c } else { '_' }).collect();
    if name.is_empty() || name.starts_with('.') { format!("host{name}") } else { name }
}

/// For a host with several processes.
pub fn process_name(host: &str, rank: u32) -> String {
    format!("{host}-rank{rank}")
}

/// The host in a [`process_name`].
pub fn host_of_process(name: &str) -> Option<&str> {
    name.rsplit_once("-rank").map(|(host, _)| host)
}

/// Makes each name safe and distinct, also on a file system that ignores case.
pub fn unique_host_names<'a>(names: impl IntoIterator<Item = &'a mut String>) {
    let mut taken = HashSet::new();
    for (place, name) in names.into_iter().enumerate() {
        let base = safe_host_name(name);
        *name = base.clone();
        let mut suffix = place;
        while !taken.insert(name.to_ascii_lowercase()) {
            *name = format!("{base}-{suffix}");
            suffix += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twins_and_paths_become_distinct_plain_names() {
        let mut names = ["tpu", "TPU", "../etc", "[::1]:9012", ""].map(String::from);
        unique_host_names(&mut names);
        assert_eq!(names, ["tpu", "TPU-1", "host.._etc", "__1_9012", "host"]);
        assert!(names.iter().all(|name| check_name("host", name).is_ok()));
    }
}
