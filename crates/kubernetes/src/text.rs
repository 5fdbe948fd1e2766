/// At most `max_bytes` of `text`, on one line: the API server's objects have size limits.
pub fn clip(text: &str, max_bytes: usize) -> String {
    const MORE: &str = "…";
    let line = text.replace(char::is_control, " ");
    if line.len() <= max_bytes {
        return line;
    }
    format!("{}{MORE}", &line[..line.floor_char_boundary(max_bytes.saturating_sub(MORE.len()))])
}
