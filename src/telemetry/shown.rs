//! Callers' bytes as short text. Whoever prints it escapes it for the terminal, the log or the page.

use std::borrow::Cow;

use crate::policy::Entry;

const SHOWN_BYTES: usize = 96;
const SHOWN_ENTRIES: usize = 8;
const DIGEST_DIGITS: usize = 16;

/// Under `redact`, a digest.
pub fn shown(value: &[u8], redact: bool) -> Cow<'_, str> {
    if redact {
        return format!("#{}", &blake3::hash(value).to_hex()[..DIGEST_DIGITS]).into();
    }
    match value.get(..SHOWN_BYTES).filter(|_| value.len() > SHOWN_BYTES) {
        Some(start) => format!("{}…", String::from_utf8_lossy(start)).into(),
        None => String::from_utf8_lossy(value),
    }
}

/// `k=v,k=v` as the command line takes it, with each part as [`shown`] gives it.
pub fn shown_entries(entries: &[Entry], redact: bool) -> String {
    let mut text = String::new();
    write_entries(&mut text, entries, |_| redact);
    text
}

/// Appends what [`shown_entries`] gives, but redacts only the values that `is_secret` picks.
pub fn write_entries(text: &mut String, entries: &[Entry], is_secret: impl Fn(&Entry) -> bool) {
    for (index, entry) in entries.iter().take(SHOWN_ENTRIES).enumerate() {
        text.extend((index > 0).then_some(','));
        write_part(text, &shown(&entry.key, false), b",\\=");
        text.push('=');
        write_part(text, &shown(&entry.value, is_secret(entry)), b",\\");
    }
    if entries.len() > SHOWN_ENTRIES {
        text.push_str(&format!(",… {} more", entries.len() - SHOWN_ENTRIES));
    }
}

fn write_part<const N: usize>(text: &mut String, part: &str, escaped: &[u8; N]) {
    let mut start = 0;
    for (at, _) in part.bytes().enumerate().filter(|(_, byte)| escaped.contains(byte)) {
        text.extend([&part[start..at], "\\"]);
        start = at;
    }
    text.push_str(&part[start..]);
}

/// Why an entry that was copied from a list or a log is not the caller's own, if it looks so.
pub fn why_inexact(entry: &Entry, is_secret: bool) -> Option<String> {
    let is_digest = |text: &str| {
        text.strip_prefix('#').is_some_and(|digits| {
            digits.len() == DIGEST_DIGITS && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
        })
    };
    // An owner in a usage report is cut later, and then ends in its digest.
    let is_cut = |text: &str| {
        text.rsplit_once('…').is_some_and(|(start, end)| {
            start.len() >= SHOWN_BYTES && (end.is_empty() || is_digest(end))
        })
    };
    let value = str::from_utf8(&entry.value).ok()?;
    let cause = match value {
        _ if is_secret && is_digest(value) => "is a digest: the policy redacts the real one",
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
        assert_eq!(shown_entries(&entries, false), r"a\=b=x\,y=\\ z,c=");
        assert!(shown_entries(&vec![entry("k", "v"); 10], false).ends_with("k=v,… 2 more"));
    }

    #[test]
    fn whatever_is_shown_inexactly_is_known_for_it() {
        let long = "é".repeat(49) + "x";
        for (value, redact) in [(&b"secret"[..], true), (long.as_bytes(), false), (b"\xff", false)]
        {
            assert!(why_inexact(&entry("k", &*shown(value, redact)), redact).is_some());
            assert_eq!(why_inexact(&entry("k", value), redact), None);
        }
        for value in ["#0123456789abcdef", "wait…"] {
            assert_eq!(why_inexact(&entry("k", value), false), None);
        }
    }
}
