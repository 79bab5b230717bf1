//! Iterates over the fields of an encoded protobuf message without decoding it.

use prost_reflect::{Kind, MessageDescriptor};

/// prost refuses a message that nests deeper.
const MAX_DEPTH: usize = 100;

/// Yields each field's number, with its bytes if it is length-delimited. Stops at the first malformed field,
/// as decoding does.
pub fn fields(mut rest: &[u8]) -> impl Iterator<Item = (u32, Option<&[u8]>)> {
    std::iter::from_fn(move || {
        let key = read_varint(&mut rest)?;
        let (skipped, kept) = match key & 7 {
            0 => read_varint(&mut rest).map(|_| (0, 0))?,
            1 => (8, 0),
            2 => (0, read_varint(&mut rest)?),
            // The start and end markers of a group. A group's fields are treated as the message's own.
            3 | 4 => (0, 0),
            5 => (4, 0),
            _ => return None,
        };
        let bytes;
        (bytes, rest) = rest.get(skipped..)?.split_at_checked(kept)?;
        Some(((key >> 3) as u32, (key & 7 == 2).then_some(bytes)))
    })
}

fn read_varint(rest: &mut &[u8]) -> Option<usize> {
    rest.first()?;
    prost::decode_length_delimiter(rest).ok()
}

/// Counts the fields of a message, including those of nested messages.
pub fn count_fields(message: &[u8], of_type: &MessageDescriptor) -> usize {
    fn count(message: &[u8], of_type: &MessageDescriptor, depth: usize) -> usize {
        let nested = |(number, bytes): (u32, Option<&[u8]>)| {
            let Some(field) = of_type.get_field(number).filter(|_| depth < MAX_DEPTH) else {
                return 0;
            };
            match (field.kind(), bytes) {
                (Kind::Message(inner), Some(bytes)) => count(bytes, &inner, depth + 1),
                // prost ignores the wire type of a map field, so it would parse the rest differently from
                // `fields`. Assume the worst case of one field per byte.
                (_, None) if field.is_map() => message.len(),
                _ => 0,
            }
        };
        fields(message).map(|field| 1 + nested(field)).sum()
    }
    count(message, of_type, 0)
}

#[cfg(test)]
mod tests {
    use super::fields;

    #[test]
    fn every_wire_type_is_passed_over() {
        let varint = [&[0x08][..], &[0xff; 9], &[0x01]].concat();
        let (fixed64, fixed32) = (b"\x1112345678", b"\x1d1234");
        let (group, text, cut_short) = (b"\x23\x24", b"\x2a\x02hi", b"\x32\x05hi");
        let message = [&varint[..], fixed64, fixed32, group, text, cut_short].concat();
        let found: Vec<_> = fields(&message).collect();
        assert_eq!(
            found,
            [(1, None), (2, None), (3, None), (4, None), (4, None), (5, Some(&b"hi"[..]))]
        );
    }
}
