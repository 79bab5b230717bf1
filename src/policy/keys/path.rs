//! `type: path`: RFC 3986 section 6.2.2 and, unless it is `exact`, what common servers ignore as well.

#[cfg(test)]
mod tests;

use indexmap::IndexSet;
use memchr::memmem;

/// What some servers do to a path before they resolve `..` in it.
type Stage = fn(&[u8]) -> Vec<u8>;

/// Servers differ in these, so `/a;%2F..%2Fb` is `/a` to one and `/b` to another.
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

/// Whether a path surely needs no change. Most do not, and this tells without allocating.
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

/// Whether more than letter case and a final slash sets a path apart from its usual spelling. A
/// backslash counts too, since some servers take it for a slash.
pub fn is_repaired(written: &[u8], usual: &[u8]) -> bool {
    let is_alike = |written: &[u8]| written.eq_ignore_ascii_case(usual);
    let has_final_slash = usual != b"/" && written.strip_suffix(b"/").is_some_and(is_alike);
    !(is_alike(written) || has_final_slash) || usual.contains(&b'\\') || contains(usual, b"%5C")
}

pub fn exact(path: &[u8]) -> Vec<u8> {
    let path = with_usual_escapes(path, |byte| byte);
    let mut resolved = resolve_dots(&path, true);
    let last = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    if is_dots_or_empty(last) && !matches!(&resolved[..], b"" | b"/") {
        resolved.push(b'/');
    }
    resolved
}

/// The usual spelling of each path that a common server may take this one for. There is at least one,
/// and the first is the most folded.
pub fn folded(path: &[u8]) -> Vec<Vec<u8>> {
    let path = with_usual_escapes(path, |byte| byte.to_ascii_lowercase());
    let orders = if is_ambiguous(&path) { &ORDERS[..] } else { &[&[][..]] };
    let merging: &[bool] = if contains(&path, b"..") { &[true, false] } else { &[true] };
    let mut readings = Vec::new();
    for order in orders {
        let prepared = order.iter().fold(path.clone(), |path, stage| stage(&path));
        for &merges_slashes in merging {
            let resolved = resolve_dots(&prepared, merges_slashes);
            // Dots that only show now were a name to this server, so they lead nowhere.
            let rest = with_slashes_decoded(&without_parameters(&resolved));
            let names = segments(&rest).filter(|segment| !is_dots_or_empty(segment));
            readings.push(joined(&rest, &names.collect::<Vec<_>>()));
        }
    }
    // Other servers route by the path as it stands, as with an id that holds `%2F`.
    for order in orders.iter().filter(|order| order.len() < 2) {
        let prepared = order.iter().fold(path.clone(), |path, stage| stage(&path));
        readings.push(resolve_dots(&prepared, true));
    }
    let decoded = readings.iter().filter(|reading| reading.contains(&b'%')).map(|own| decoded(own));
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

/// With a first slash if `original` has one.
fn joined(original: &[u8], segments: &[&[u8]]) -> Vec<u8> {
    let mut path = Vec::from_iter(original.starts_with(b"/").then_some(b'/'));
    path.extend(segments.join(&b'/'));
    path
}

/// Unless slashes are merged first, the `..` of `/a//..` removes only the empty segment.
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

/// Drops a fragment, decodes the unreserved characters and writes other escapes in capitals. A stray
/// `%` is escaped, or it could form a new escape with what has been decoded.
fn with_usual_escapes(path: &[u8], fold: impl Fn(u8) -> u8) -> Vec<u8> {
    let path = &path[..memchr::memchr(b'#', path).unwrap_or(path.len())];
    let mut pieces = path.split(|&byte| byte == b'%');
    let mut usual: Vec<u8> =
        pieces.next().unwrap_or_default().iter().map(|&byte| fold(byte)).collect();
    for piece in pieces {
        let digit = |at: usize| char::from(*piece.get(at)?).to_digit(16);
        let (byte, rest) = match digit(0).zip(digit(1)) {
            Some((high, low)) => ((high * 16 + low) as u8, &piece[2..]),
            None => (b'%', piece),
        };
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            usual.push(fold(byte));
        } else {
            usual.extend(percent_encoding::percent_encode_byte(byte).bytes());
        }
        usual.extend(rest.iter().map(|&byte| fold(byte)));
    }
    usual
}
