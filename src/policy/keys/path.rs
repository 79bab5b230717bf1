//! `type: path`: normalizes a URL path as in RFC 3986 section 6.2.2. Unless `exact` is set, it also removes
//! differences that common servers ignore.

#[cfg(test)]
mod tests;

use indexmap::IndexSet;
use memchr::memmem;

/// A transformation that some servers apply to a path before they resolve `..` in it.
type Stage = fn(&[u8]) -> Vec<u8>;

/// The sequences of stages that servers use. `/a;%2F..%2Fb` is `/a` to one server and `/b` to another.
const ORDERS: [&[Stage]; 5] = [
    &[without_parameters, with_slashes_decoded],
    &[with_slashes_decoded, without_parameters],
    &[with_slashes_decoded],
    &[without_parameters],
    &[],
];

pub fn without_query(value: &[u8]) -> &[u8] {
    &value[..memchr::memchr(b'?', value).unwrap_or(value.len())]
}

/// Whether a path certainly needs no change. This is the fast path for most values, and does not allocate.
pub fn is_plain(path: &[u8]) -> bool {
    // A path that starts with a dot is treated like a segment that does.
    let mut previous = 0;
    let is_unusual = |&byte: &u8| {
        matches!(
            (std::mem::replace(&mut previous, byte), byte),
            (_, b'A'..=b'Z' | b'%' | b';' | b'#' | b'\\') | (b'/', b'/') | (b'/' | 0, b'.')
        )
    };
    !path.iter().any(is_unusual) && (path == b"/" || !path.ends_with(b"/"))
}

/// Whether a path differs from its normalized form in more than letter case and a trailing slash. A backslash
/// also counts, since some servers treat it as a slash.
pub fn is_repaired(written: &[u8], normalized: &[u8]) -> bool {
    let is_alike = |written: &[u8]| written.eq_ignore_ascii_case(normalized);
    let has_final_slash = normalized != b"/" && written.strip_suffix(b"/").is_some_and(is_alike);
    !(is_alike(written) || has_final_slash)
        || normalized.contains(&b'\\')
        || contains(normalized, b"%5C")
}

pub fn exact(path: &[u8]) -> Vec<u8> {
    let path = normalize_escapes(path, |byte| byte);
    let mut resolved = resolve_dots(&path, true);
    let last = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if is_dots_or_empty(last) && !matches!(&resolved[..], b"" | b"/") {
        resolved.push(b'/');
    }
    resolved
}

/// Returns the normalized form of each way in which a common server may read this path. There is at least
/// one, and the first is the most heavily normalized.
pub fn folded(path: &[u8]) -> Vec<Vec<u8>> {
    let path = normalize_escapes(path, |byte| byte.to_ascii_lowercase());
    let orders = if is_ambiguous(&path) { &ORDERS[..] } else { &[&[][..]] };
    let merging: &[bool] = if contains(&path, b"..") { &[true, false] } else { &[true] };
    let mut readings = Vec::new();
    for order in orders {
        let prepared = order.iter().fold(path.clone(), |path, stage| stage(&path));
        for &merges_slashes in merging {
            let resolved = resolve_dots(&prepared, merges_slashes);
            // A `..` that appears only after this decoding was an ordinary name to this server, so it is
            // dropped rather than resolved.
            let rest = with_slashes_decoded(&without_parameters(&resolved));
            let names = segments(&rest).filter(|segment| !is_dots_or_empty(segment));
            readings.push(joined(&rest, &names.collect::<Vec<_>>()));
        }
    }
    // Other servers keep `%2F` or `;parameters` when they route, for example in an id that contains `%2F`.
    for order in orders.iter().filter(|order| order.len() < 2) {
        let prepared = order.iter().fold(path.clone(), |path, stage| stage(&path));
        readings.push(resolve_dots(&prepared, true));
    }
    let decoded =
        readings.iter().filter(|reading| reading.contains(&b'%')).map(|path| decoded(path));
    let all: IndexSet<_> = readings.iter().cloned().chain(decoded).collect();
    all.into_iter().collect()
}

/// Decodes the escapes that cannot change how a path is divided.
fn decoded(path: &[u8]) -> Vec<u8> {
    let mut pieces = path.split(|&byte| byte == b'%');
    let mut decoded = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let digits = piece.get(..2).and_then(|digits| str::from_utf8(digits).ok());
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) if !byte.is_ascii_control() && !b"/;?#%\\".contains(&byte) => {
                decoded.push(byte);
                decoded.extend(&piece[2..]);
            }
            _ => decoded.extend([b"%", piece].concat()),
        }
    }
    decoded
}

pub fn is_ambiguous(path: &[u8]) -> bool {
    path.contains(&b';') || contains(path, b"%2F")
}

fn contains(path: &[u8], part: &[u8]) -> bool {
    memmem::find(path, part).is_some()
}

fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

fn is_dots_or_empty(segment: &[u8]) -> bool {
    matches!(segment, b"" | b"." | b"..")
}

/// Joins the segments, with a leading slash if `original` has one.
fn joined(original: &[u8], segments: &[&[u8]]) -> Vec<u8> {
    let mut path = Vec::from_iter(original.starts_with(b"/").then_some(b'/'));
    path.extend(segments.join(&b'/'));
    path
}

/// Resolves `.` and `..`. Without `merges_slashes`, the `..` in `/a//..` removes only the empty segment.
fn resolve_dots(path: &[u8], merges_slashes: bool) -> Vec<u8> {
    let mut kept = Vec::new();
    for segment in segments(path) {
        match segment {
            b".." => drop(kept.pop()),
            b"." => {}
            b"" if merges_slashes => {}
            _ => kept.push(segment),
        }
    }
    kept.retain(|segment| !segment.is_empty());
    joined(path, &kept)
}

fn without_parameters(path: &[u8]) -> Vec<u8> {
    let names = segments(path).filter_map(|segment| segment.split(|&byte| byte == b';').next());
    names.collect::<Vec<_>>().join(&b'/')
}

fn with_slashes_decoded(path: &[u8]) -> Vec<u8> {
    let (mut decoded, mut start) = (Vec::with_capacity(path.len()), 0);
    for at in memmem::find_iter(path, b"%2F") {
        decoded.extend(&path[start..at]);
        decoded.push(b'/');
        start = at + b"%2F".len();
    }
    decoded.extend(&path[start..]);
    decoded
}

/// Drops any fragment, decodes unreserved characters and writes other escapes in upper case. A stray `%` is
/// escaped, since it could otherwise form a new escape with the decoded text.
fn normalize_escapes(path: &[u8], fold: impl Fn(u8) -> u8) -> Vec<u8> {
    let path = &path[..memchr::memchr(b'#', path).unwrap_or(path.len())];
    let mut pieces = path.split(|&byte| byte == b'%');
    let mut normalized: Vec<u8> =
        pieces.next().unwrap_or_default().iter().map(|&byte| fold(byte)).collect();
    for piece in pieces {
        let digit = |at: usize| char::from(*piece.get(at)?).to_digit(16);
        let (byte, rest) = match digit(0).zip(digit(1)) {
            Some((high, low)) => ((high * 16 + low) as u8, &piece[2..]),
            None => (b'%', piece),
        };
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            normalized.push(fold(byte));
        } else {
            normalized.extend(percent_encoding::percent_encode_byte(byte).bytes());
        }
        normalized.extend(rest.iter().map(|&byte| fold(byte)));
    }
    normalized
}
