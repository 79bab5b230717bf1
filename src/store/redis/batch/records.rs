//! Encodes the records of a batch's calls for `scripts/general/records.lua`, and reads conflicts.
//!
//! Each such call has, in this order:
//! - how many records it expects (2 bytes) and writes (2), and the length of all that follows (4);
//! - for each that it expects, its key's number (2) and its version (7);
//! - for each that it writes, its key's number (2), its new version (7, or 0 to delete it), its life (7),
//!   its contents with their length (4) in front, and how many receipts it gets (2);
//! - after each write, for each receipt, the check's number in the call (2) and its [`ReceiptKind`] (1).
//!
//! On a conflict the reply has each record that the call expects, with its length (4) in front.

use std::sync::Arc;

use bytes::{Buf, BufMut, TryGetError};
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::encoding::ReceiptKind;
use crate::{
    policy::BudgetKey,
    store::{ABSENT, Call, Conflict, Item, Record, RecordEdit},
};

#[derive(Default)]
pub struct Records {
    /// Each record's key, with how many times the batch names it. These keys come after all other keys, and
    /// are numbered separately from 1.
    pub keys: IndexMap<BudgetKey, usize, RandomState>,
    pub packed: Vec<u8>,
    /// For each call, the keys of the records that it compares.
    expected: Vec<Vec<BudgetKey>>,
}

impl Records {
    /// Adds the records of an expanded call, and returns its position among the calls that have records.
    pub fn push(&mut self, call: &Call) -> usize {
        let (records, start) = (call.records(), self.packed.len());
        let expected = || records.iter().flat_map(|(write, _)| &write.expected);
        let writes = || records.iter().filter(|(write, _)| !matches!(write.edit, RecordEdit::None));
        self.packed.put_u16_le(expected().count() as u16);
        self.packed.put_u16_le(writes().count() as u16);
        self.packed.put_u32_le(0);
        for (key, version) in expected() {
            self.put_key(*key);
            self.packed.put_uint_le(*version, 7);
        }
        for (write, positions) in writes() {
            let (version, life, contents, receipts) = match &write.edit {
                RecordEdit::Put { version, life, contents, with_receipts } => (
                    *version,
                    *life,
                    &contents[..],
                    if *with_receipts { &positions[..] } else { &[] },
                ),
                RecordEdit::Delete | RecordEdit::None => (ABSENT, 0, &[][..], &[][..]),
            };
            self.put_key(write.key());
            self.packed.put_uint_le(version, 7);
            self.packed.put_uint_le(life, 7);
            self.packed.put_u32_le(contents.len() as u32);
            self.packed.put_slice(contents);
            self.packed.put_u16_le(receipts.len() as u16);
            for &position in receipts {
                self.packed.put_u16_le(position as u16 + 1);
                self.packed.put_u8(receipt_kind(&call.items[position]) as u8);
            }
        }
        let length = (self.packed.len() - start - 8) as u32;
        self.packed[start + 4..start + 8].copy_from_slice(&length.to_le_bytes());
        self.expected.push(expected().map(|(key, _)| *key).collect());
        self.expected.len() - 1
    }

    fn put_key(&mut self, key: BudgetKey) {
        let entry = self.keys.entry(key);
        self.packed.put_u16_le(entry.index() as u16 + 1);
        *entry.or_default() += 1;
    }

    /// Whether no other call names the call's first record. The call names it twice, to compare and to write.
    pub fn is_named_by_one(&self, call: usize) -> bool {
        self.keys[&self.expected[call][0]] == 2
    }

    /// Reads the records found in a conflict. Returns `None` if a key holds something that is not a record.
    pub fn read_conflict(
        &self,
        call: usize,
        reply: &mut &[u8],
    ) -> Result<Option<Conflict>, TryGetError> {
        let (mut conflict, mut is_readable) = (Conflict::default(), true);
        for key in &self.expected[call] {
            let requested = reply.try_get_u32_le()? as usize;
            let available = reply.len();
            let stored =
                reply.split_off(..requested).ok_or(TryGetError { requested, available })?;
            let record = Record::read(stored);
            is_readable &= record.is_some() || stored.is_empty();
            conflict.found.push((*key, record));
        }
        Ok(is_readable.then_some(conflict))
    }
}

/// Whether the call's only use of records is to write one new one, with a receipt for each of its checks.
/// `scripts/general/openings.lua` then writes it, but cannot give the receipt of a leaky bucket.
pub fn only_opens(call: &Call) -> bool {
    let Some(write) = call.items.first().and_then(|item| item.record.as_ref()) else {
        return false;
    };
    let is_recorded = |item: &Item| {
        let has_same_record = item.record.as_ref().is_some_and(|other| Arc::ptr_eq(other, write));
        let params = item.params();
        has_same_record && !item.is_placeholder() && params.cost > 0 && !params.queues
    };
    matches!(write.edit, RecordEdit::Put { with_receipts: true, .. })
        && matches!(write.expected[..], [(_, ABSENT)])
        && call.items.iter().all(is_recorded)
}

fn receipt_kind(item: &Item) -> ReceiptKind {
    match item.params().kind {
        _ if item.features.adaptive().is_some() => ReceiptKind::Adaptive,
        kind if kind.has_windows() => ReceiptKind::Window,
        kind if kind.has_permits() => ReceiptKind::None,
        kind if kind.is_large() => ReceiptKind::Entry,
        _ if item.params().queues => ReceiptKind::Wait,
        _ => ReceiptKind::Price,
    }
}
