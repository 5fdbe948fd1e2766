/// At most `max_bytes` of `text`, on one line that kubectl can show: the API server's objects have size limits.
pub fn clip(text: &str, max_bytes: usize) -> String {
    const MORE: &str = "…";
    let line = sliceprof_core::printable(text);
    if line.len() <= max_bytes {
        return line.into();
    }
    format!("{}{MORE}", &line[..line.floor_char_boundary(max_bytes.saturating_sub(MORE.len()))])
}
