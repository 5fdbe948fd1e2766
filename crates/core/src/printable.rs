//! Text from jobs, traces and peers, made safe to show.

use std::borrow::Cow;

/// `text` on one line, with nothing that a terminal would obey, reorder or hide.
///
/// Tabs and line ends become spaces, and the rest get JSON's escapes, as in `\u202e`. So compact JSON keeps its value.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unprintable) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\t' | '\n' | '\r' => shown.push(' '),
            _ if is_unprintable(character) => {
                shown.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            }
            _ => shown.push(character),
        }
    }
    shown.into()
}

/// The two joiners, U+200C and U+200D, are left alone: Persian and emoji are spelled with them.
fn is_unprintable(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            // Marks, embeddings, overrides and isolates of direction.
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{206f}'
            // Separators of lines and paragraphs.
            | '\u{2028}' | '\u{2029}'
            // Invisible, so that two names could look alike.
            | '\u{ad}' | '\u{180e}' | '\u{200b}' | '\u{2060}'..='\u{2064}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}'
            | '\u{e0000}'..='\u{e007f}'
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_would_steer_a_terminal_is_escaped() {
        assert_eq!(printable("a\u{202e}b\u{9b}2J\x1b[0m\u{2066}\r\n"), r"a\u202eb\u009b2J\u001b[0m\u2066  ");
    }

    #[test]
    fn text_in_any_script_is_left_as_it_is() {
        let text = "étape 步骤 می\u{200c}خواهم 👩\u{200d}🔬 C:\\jobs";
        assert_eq!(printable(text), text);
    }

    #[test]
    fn an_escape_beyond_the_basic_plane_is_a_surrogate_pair_as_in_json() {
        assert_eq!(printable("\u{e0041}"), r"\udb40\udc41");
    }
}
