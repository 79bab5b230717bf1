//! Patterns in which `*` stands for any run of bytes.

/// Like [`wildcard_matches`], but a pattern without a `*` must equal the value.
pub fn matches(pattern: &str, value: &[u8]) -> bool {
    pattern.as_bytes() == value || (pattern.contains('*') && wildcard_matches(pattern, value))
}

/// The pattern must have a `*`.
pub fn wildcard_matches(pattern: &str, value: &[u8]) -> bool {
    let mut parts = pattern.split('*').map(str::as_bytes);
    let first = parts.next().unwrap_or_default();
    let last = parts.next_back().unwrap_or_default();
    let middle = value.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
    let after = |rest, part: &[u8]| memchr::memmem::find(rest, part).map(|at| at + part.len());
    middle
        .and_then(|middle| parts.try_fold(middle, |rest, part| Some(&rest[after(rest, part)?..])))
        .is_some()
}
