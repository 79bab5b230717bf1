//! A record's contents: how they are read, how long they are kept, and which attempts they list.

use bytes::Bytes;
use prost::Message;

use super::id::Secret;
use crate::{
    proto::v1::{StoredAttempt, StoredRecord, stored_record::State},
    store::{Record, RecordEdit, new_version},
    time::{MINUTE, Micros},
};

/// An open record lives at least this long, so that a replica which lost the reply can still find it.
pub const SHORTEST_LIFE: Micros = MINUTE;

/// Beyond this many, a check's attempts are not tracked, and its charges are never refunded.
const MOST_ATTEMPTS: usize = 16;

impl StoredRecord {
    /// Decodes a record, and merges in the store's receipts and write time. None if it is corrupt.
    pub(super) fn read(stored: &Record) -> Option<Self> {
        let mut record = Self::decode(stored.contents.clone()).ok()?;
        if record.charged_at == 0 && record.state() == State::Open {
            let mut receipts = stored.receipts.iter();
            record.charges.retain_mut(|charge| {
                let Some(receipt) = receipts.next() else { return false };
                charge.add_receipt(receipt, stored.written_at);
                if charge.delays_call && receipt.charge_position > 0 {
                    let turn_at = stored.written_at + receipt.charge_position;
                    record.turn_at = record.turn_at.max(turn_at);
                }
                receipt.is_charged || charge.estimate == 0
            });
        }
        for time in [&mut record.admitted_at, &mut record.charged_at, &mut record.renewed_at] {
            if *time == 0 {
                *time = stored.written_at;
            }
        }
        Some(record)
    }

    /// Returns the edit that stores this record, or that deletes it if it is not needed any more.
    pub(super) fn edit(&self, now: Micros) -> RecordEdit {
        let is_open = self.state() == State::Open;
        let renewed_at = if self.renewed_at == 0 { now } else { self.renewed_at };
        let open_until = (renewed_at + 2 * self.hold).max(now + SHORTEST_LIFE);
        let until = self.kept_until.max(if is_open { open_until } else { 0 });
        if until <= now {
            return RecordEdit::Delete;
        }
        RecordEdit::Put {
            version: new_version(),
            contents: self.encode_to_vec(),
            life: until - now,
            with_receipts: is_open && self.charged_at == 0,
        }
    }

    /// Whether the record's call counts as admitted.
    pub(super) fn is_admitted(&self) -> bool {
        matches!(self.state(), State::Open | State::Settled)
    }

    /// Whether an id with this secret may settle the record. An address derived from a request id can be
    /// guessed, so the record that holds such an id (`id_rest`) also requires a known secret.
    pub(super) fn accepts(&self, secret: &[u8]) -> bool {
        self.id_rest.is_empty() || self.attempts.iter().any(|attempt| attempt.secret == secret)
    }

    /// Adds an attempt to the record, or updates its entry.
    pub(super) fn note_attempt(&mut self, secret: &Secret, has_left: bool) {
        let is_full = self.attempts.len() >= MOST_ATTEMPTS;
        match self.attempts.iter_mut().find(|attempt| attempt.secret == secret[..]) {
            Some(attempt) => attempt.has_left = has_left,
            None if is_full => {}
            None => {
                self.attempts
                    .push(StoredAttempt { secret: Bytes::copy_from_slice(secret), has_left });
            }
        }
    }

    pub(super) fn have_all_left(&self) -> bool {
        self.attempts.len() < MOST_ATTEMPTS && self.attempts.iter().all(|attempt| attempt.has_left)
    }

    /// Closes the record, keeping only what a repeat of the call needs.
    pub(super) fn close(&mut self, state: State) {
        self.set_state(state);
        (self.charges, self.priced_names, self.amounts) = Default::default();
    }
}
