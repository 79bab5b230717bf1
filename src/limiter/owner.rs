//! A budget's owner, as a usage report names it.

use std::fmt::Write;

use crate::{
    policy::{Entry, Limit, Owners},
    telemetry::shown,
};

const MAX_PART_BYTES: usize = 256;

/// `k=v,k=v`, as the command line takes it. Different owners get different names.
pub fn name(owners: &Owners, limit: &Limit, redact: bool) -> String {
    let mut text = String::new();
    owners.describe(limit, |key, value| {
        text.extend((!text.is_empty()).then_some(','));
        add(&mut text, key, &[',', '\\', '=']);
        text.push('=');
        match redact {
            true => text.push_str(&shown(value, true)),
            false => add(&mut text, value, &[',', '\\']),
        }
    });
    text
}

/// As a charge lists them.
pub fn entries_as_json(entries: &[Entry], redact: bool) -> String {
    let object = |entry: &Entry| serde_json::json!({ "key": text(&entry.key, false), "value": text(&entry.value, redact) });
    entries.iter().map(object).collect::<serde_json::Value>().to_string()
}

/// A key or a value by itself, as text that any database can hold.
fn text(part: &[u8], redact: bool) -> String {
    let mut text = String::new();
    match redact {
        true => text.push_str(&shown(part, true)),
        false => add(&mut text, part, &[]),
    }
    text
}

/// A part that is too long is cut, and ends in its digest.
fn add(text: &mut String, part: &[u8], escaped: &[char]) {
    for chunk in part[..part.len().min(MAX_PART_BYTES)].utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                _ if character.is_ascii_control() => add_byte(text, character as u8),
                _ if escaped.contains(&character) => text.extend(['\\', character]),
                _ => text.push(character),
            }
        }
        chunk.invalid().iter().for_each(|&byte| add_byte(text, byte));
    }
    if part.len() > MAX_PART_BYTES {
        text.extend(["…", &shown(part, true)]);
    }
}

fn add_byte(text: &mut String, byte: u8) {
    write!(text, "\\x{byte:02x}").ok();
}
