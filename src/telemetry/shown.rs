//! Formats callers' descriptors as short text, `k=v,k=v`, and parses that text.

use std::{borrow::Cow, iter::repeat_n};

use crate::policy::{Entry, digest, is_digest};

const SHOWN_BYTES: usize = 96;
const SHOWN_ENTRIES: usize = 8;

/// Returns a value shortened for display, or its digest if it is secret. The result is not escaped.
pub fn shown(value: &[u8], is_secret: bool) -> Cow<'_, str> {
    if is_secret {
        return digest(value).into();
    }
    match value.get(..SHOWN_BYTES).filter(|_| value.len() > SHOWN_BYTES) {
        Some(start) => format!("{}…", String::from_utf8_lossy(start)).into(),
        None => String::from_utf8_lossy(value),
    }
}

/// Formats entries as the command line takes them, with each part passed through [`shown`].
pub fn shown_entries(entries: &[Entry], is_secret: impl Fn(&[u8]) -> bool) -> String {
    let mut text = String::new();
    write_entries(&mut text, entries, is_secret);
    text
}

/// Appends what [`shown_entries`] gives.
pub fn write_entries(text: &mut String, entries: &[Entry], is_secret: impl Fn(&[u8]) -> bool) {
    for (index, entry) in entries.iter().take(SHOWN_ENTRIES).enumerate() {
        text.extend((index > 0).then_some(','));
        write_key(text, &shown(&entry.key, false));
        text.push('=');
        write_part(text, &shown(&entry.value, is_secret(&entry.key)), b",\\");
    }
    if entries.len() > SHOWN_ENTRIES {
        text.push_str(&format!(",… {} more", entries.len() - SHOWN_ENTRIES));
    }
}

/// Replaces the values in a shown descriptor that have become secret since it was written.
pub fn hide_secrets(text: &mut String, is_secret: impl Fn(&[u8]) -> bool) {
    let is_exposed = |key: &[u8], value: &[u8]| !is_digest(value) && is_secret(key);
    // Nearly every descriptor needs no change, so it is parsed only if it might.
    let mut pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    if !text.contains('\\')
        && !pairs.any(|(key, value)| is_exposed(key.as_bytes(), value.as_bytes()))
    {
        return;
    }
    let end = text.rfind(",… ").filter(|&at| !text[at..].contains('=')).unwrap_or(text.len());
    let Ok(mut entries) = parse_entries(&text[..end]) else { return };
    let mut is_changed = false;
    for entry in entries.iter_mut().filter(|entry| is_exposed(&entry.key, &entry.value)) {
        (entry.value, is_changed) = (digest(&entry.value).into(), true);
    }
    if is_changed {
        text.replace_range(..end, &shown_entries(&entries, |_| false));
    }
}

/// A space at either end is written as `\x20`, since parsing drops the spaces that people type around a key.
fn write_key(text: &mut String, key: &str) {
    let (after_spaces, inner) = (key.trim_start_matches(' '), key.trim_matches(' '));
    text.extend(repeat_n(r"\x20", key.len() - after_spaces.len()));
    write_part(text, inner, b",\\=");
    text.extend(repeat_n(r"\x20", after_spaces.len() - inner.len()));
}

/// Appends a key or a value, with a backslash before each of the `separators`.
pub fn write_part(text: &mut String, part: &str, separators: &[u8]) {
    let mut start = 0;
    for (at, _) in part.bytes().enumerate().filter(|(_, byte)| separators.contains(byte)) {
        text.extend([&part[start..at], "\\"]);
        start = at;
    }
    text.push_str(&part[start..]);
}

/// Parses `k=v,k=v`. `\,`, `\=` and `\\` are those characters, `\xNN` is a byte and `\u{N}` a character.
pub fn parse_entries(text: &str) -> Result<Vec<Entry>, String> {
    let (mut entries, mut key, mut word) = (Vec::new(), None::<Vec<u8>>, Vec::new());
    let text = format!("{text},");
    let mut rest = text.as_bytes();
    while let Some((&byte, after)) = rest.split_first() {
        rest = after;
        match (byte, after) {
            (b'\\', [escaped @ (b',' | b'=' | b'\\'), after @ ..]) => {
                word.push(*escaped);
                rest = after;
            }
            (b'\\', [b'x', high, low, after @ ..])
                if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
            {
                let digit = |digit: &u8| char::from(*digit).to_digit(16).unwrap_or(0) as u8;
                word.push(digit(high) << 4 | digit(low));
                rest = after;
            }
            (b'\\', [b'u', b'{', after @ ..])
                if let Some((character, after)) = read_character(after) =>
            {
                word.extend(character.encode_utf8(&mut [0; 4]).bytes());
                rest = after;
            }
            (b' ', _) if key.is_none() => {
                let spaces = after.iter().take_while(|&&byte| byte == b' ').count();
                rest = &after[spaces..];
                let is_inside = !word.is_empty() && !rest.starts_with(b"=");
                word.extend(repeat_n(b' ', if is_inside { 1 + spaces } else { 0 }));
            }
            (b'=', _) if key.is_none() => key = Some(std::mem::take(&mut word)),
            (b',', _) if key.is_none() && word.starts_with("…".as_bytes()) => {
                return Err("this descriptor has been cut short: give all its entries".to_owned());
            }
            (b',', _) => {
                let cause = || {
                    let word = String::from_utf8_lossy(&word);
                    format!("{word:?} is not KEY=VALUE; write a comma in a value as \\,")
                };
                let key = key.take().filter(|key| !key.is_empty()).ok_or_else(cause)?;
                entries.push(Entry::new(key.into(), std::mem::take(&mut word).into()));
            }
            _ => word.push(byte),
        }
    }
    key.is_none().then_some(entries).ok_or("a descriptor cannot end in a lone \\".to_owned())
}

/// Parses what follows `\u{`. Returns the character and the text after the closing brace.
fn read_character(text: &[u8]) -> Option<(char, &[u8])> {
    let end = text.iter().take(7).position(|&byte| byte == b'}')?;
    let number = u32::from_str_radix(str::from_utf8(&text[..end]).ok()?, 16).ok()?;
    Some((char::from_u32(number)?, &text[end + 1..]))
}

/// If an entry looks like a digest or a shortened or lossy copy of the caller's real value, says which.
pub fn why_inexact(entry: &Entry, is_secret: bool) -> Option<String> {
    // A usage report cuts an owner at a greater length, and appends its digest.
    let is_cut = |text: &str| {
        text.rsplit_once('…').is_some_and(|(start, end)| {
            start.len() >= SHOWN_BYTES && (end.is_empty() || is_digest(end.as_bytes()))
        })
    };
    let value = str::from_utf8(&entry.value).ok()?;
    let cause = match value {
        _ if is_secret && is_digest(&entry.value) => "is a digest: the policy redacts the real one",
        _ if is_cut(value) => "has been cut short",
        _ if value.contains(char::REPLACEMENT_CHARACTER) => "had bytes that are not UTF-8",
        _ => return None,
    };
    Some(format!("the value of `{}` {cause}", shown(&entry.key, false)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(key: &str, value: impl AsRef<[u8]>) -> Entry {
        Entry::new(key.to_owned().into(), value.as_ref().to_vec().into())
    }

    #[test]
    fn separators_are_escaped_and_a_cut_has_a_sign() {
        let entries = [entry("a=b", r"x,y=\ z"), entry("c", "")];
        assert_eq!(shown_entries(&entries, |_| false), r"a\=b=x\,y=\\ z,c=");
        assert!(shown_entries(&vec![entry("k", "v"); 10], |_| false).ends_with("k=v,… 2 more"));
    }

    #[test]
    fn a_value_that_becomes_secret_is_shown_as_if_it_had_always_been() {
        let is_secret = |key: &[u8]| key == b"s";
        let few = vec![entry("a", "x,s=y"), entry("s", r"p,q\")];
        for entries in [few, vec![entry("s", "v"); 10], vec![entry("a", "b")]] {
            let mut text = shown_entries(&entries, |_| false);
            for _ in 0..2 {
                hide_secrets(&mut text, is_secret);
                assert_eq!(text, shown_entries(&entries, is_secret));
            }
        }
    }

    #[test]
    fn what_is_shown_is_read_back() {
        let entries = [entry("a=\n", "\u{202e},\u{9b}"), entry("  c  d ", r"\x41\")];
        let text = shown_entries(&entries, |_| false);
        let in_a_table = text.replace('\u{202e}', r"\u{202e}");
        for text in [&*text, &crate::telemetry::escape_hidden(&text), &in_a_table] {
            assert_eq!(parse_entries(text).unwrap(), entries, "{text}");
        }
    }

    #[test]
    fn separators_can_be_part_of_a_value() {
        let entries = parse_entries(r"a=x\,y=z, b\=c=,d=\\\n\x").unwrap();
        assert_eq!(entries, [entry("a", "x,y=z"), entry("b=c", ""), entry("d", r"\\n\x")]);
        for text in ["", "a", "=b", "a=b,", "a=b,c", r"a=b\"] {
            assert!(parse_entries(text).is_err(), "{text}");
        }
    }

    #[test]
    fn whatever_is_shown_inexactly_is_known_for_it() {
        let long = "é".repeat(49) + "x";
        for (value, is_secret) in
            [(&b"secret"[..], true), (long.as_bytes(), false), (b"\xff", false)]
        {
            assert!(why_inexact(&entry("k", &*shown(value, is_secret)), is_secret).is_some());
            assert_eq!(why_inexact(&entry("k", value), is_secret), None);
        }
        for value in ["#0123456789abcdef", "wait…"] {
            assert_eq!(why_inexact(&entry("k", value), false), None);
        }
    }
}
