//! Escapes the characters that would control a terminal, or reorder the text around them.

use std::{borrow::Cow, fmt::Write};

fn is_hidden(character: char) -> bool {
    let steers_text = matches!(
        character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    character.is_control() || steers_text
}

/// Replaces each byte of a control or text-direction character with `\xNN`.
pub fn escape_hidden(text: &str) -> Cow<'_, str> {
    if !text.contains(is_hidden) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        match is_hidden(character) {
            true => write_bytes(&mut escaped, character.encode_utf8(&mut [0; 4]).as_bytes()),
            false => escaped.push(character),
        }
    }
    escaped.into()
}

pub fn write_bytes(text: &mut String, bytes: &[u8]) {
    for byte in bytes {
        write!(text, "\\x{byte:02x}").ok();
    }
}

/// Writes `\uNNNN` for the control and text-direction characters that JSON encoders leave. JSON stays valid.
pub fn escape_as_in_json(output: &[u8]) -> Cow<'_, [u8]> {
    const DELETE: u8 = 0x7f;
    if output.iter().all(|&byte| byte < DELETE) {
        return output.into();
    }
    let mut escaped = Vec::with_capacity(output.len());
    for chunk in output.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character >= char::from(DELETE) && is_hidden(character) {
                true => escaped.extend(format!("\\u{:04x}", u32::from(character)).bytes()),
                false => escaped.extend(character.encode_utf8(&mut [0; 4]).bytes()),
            }
        }
        escaped.extend(chunk.invalid());
    }
    escaped.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "é\u{202e}\u{9b}\x1b\x7f👩‍💻";

    #[test]
    fn only_what_is_hidden_is_escaped() {
        assert_eq!(escape_hidden(TEXT), r"é\xe2\x80\xae\xc2\x9b\x1b\x7f👩‍💻");
    }

    #[test]
    fn json_keeps_its_meaning() {
        let json = serde_json::to_vec(TEXT).unwrap();
        let escaped = escape_as_in_json(&json);
        assert_eq!(str::from_utf8(&escaped), Ok(r#""é\u202e\u009b\u001b\u007f👩‍💻""#));
        assert_eq!(serde_json::from_slice::<String>(&escaped).unwrap(), TEXT);
    }
}
