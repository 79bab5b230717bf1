//! `type: path`, after RFC 3986 section 6.2.2.

/// None if the path needs no change.
pub fn normalize(value: &[u8]) -> Option<Vec<u8>> {
    let end = memchr::memchr2(b'?', b'#', value).unwrap_or(value.len());
    let decoded = with_usual_escapes(&value[..end]);
    let mut segments = Vec::new();
    let mut ends_in_slash = false;
    for segment in decoded.split(|&byte| byte == b'/') {
        ends_in_slash = matches!(segment, b"" | b"." | b"..");
        if segment == b".." {
            segments.pop();
        } else if !ends_in_slash {
            segments.push(segment);
        }
    }
    let mut path = Vec::from_iter(decoded.starts_with(b"/").then_some(b'/'));
    path.extend(segments.join(&b'/'));
    path.extend((ends_in_slash && !segments.is_empty()).then_some(b'/'));
    (path != value).then_some(path)
}

/// Decodes the unreserved characters and writes other escapes in capitals. A stray `%` is escaped,
/// or it could form a new escape with what has been decoded.
fn with_usual_escapes(path: &[u8]) -> Vec<u8> {
    let mut pieces = path.split(|&byte| byte == b'%');
    let mut usual = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let digit = |at: usize| char::from(*piece.get(at)?).to_digit(16);
        let (byte, rest) = match digit(0).zip(digit(1)) {
            Some((high, low)) => ((high * 16 + low) as u8, &piece[2..]),
            None => (b'%', piece),
        };
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            usual.push(byte);
        } else {
            usual.extend(format!("%{byte:02X}").bytes());
        }
        usual.extend(rest);
    }
    usual
}
