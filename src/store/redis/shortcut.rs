//! What lets the settle script amend a reservation's budgets itself, with no second round trip.
//!
//! It stands ahead of the contents as field 15 of their message, which a replica's decoder skips.
//! It holds the shortest hold (7 bytes) and, for each charge, its kind (1), then its period, rate,
//! ceiling, estimate, mark and two calendar edges (7 each), and its key with the length (2) in front.

use bytes::{Buf, BufMut};

use super::{
    keys::KeyFormat,
    layout::{SHORTCUT_TAG, put_with_length},
};
use crate::{
    algorithm::{AnyState, Kind, Mark},
    store::{Amended, Rider},
    time::Micros,
};

/// The field's length always takes two bytes of seven bits.
const LONGEST: usize = (1 << 14) - 1;

/// Writes nothing for a rider that cannot have one.
pub fn write(rider: &Rider, keys: &KeyFormat, packed: &mut Vec<u8>) {
    let charges = &rider.charges;
    if (1..charges.len()).any(|at| charges[..at].iter().any(|other| other.key == charges[at].key)) {
        return;
    }
    let (start, mut name) = (packed.len(), String::new());
    packed.put_slice(&[SHORTCUT_TAG, 0, 0]);
    packed.put_uint_le(rider.shortest_hold, 7);
    for charge in charges {
        let (terms, edges) = (charge.terms(), charge.terms().edges);
        let mark = Mark::number(terms.mark);
        packed.put_u8(terms.kind as u8);
        for number in
            [terms.period, terms.rate, terms.ceiling, terms.cost, mark, edges.first, edges.second]
        {
            packed.put_uint_le(number, 7);
        }
        keys.write(&charge.key, &mut name);
        put_with_length(packed, |packed| packed.put_slice(name.as_bytes()));
    }
    match packed.len() - start - 3 {
        length if length > LONGEST => packed.truncate(start),
        length => {
            (packed[start + 1], packed[start + 2]) = (length as u8 | 0x80, (length >> 7) as u8);
        }
    }
}

/// The script gives its moment and then, for each charge, 0 or else its kind plus 1 and its state.
pub fn read_amended(mut reply: &[u8]) -> Option<Amended> {
    let (at, mut states) = (reply.try_get_f64_le().ok()? as Micros, Vec::new());
    while let Ok(number) = reply.try_get_u8() {
        states.push(match number.checked_sub(1) {
            Some(kind) => Some(AnyState::read(Kind::numbered(kind.into())?, &mut reply).ok()?),
            None => None,
        });
    }
    Some(Amended { at, states })
}
