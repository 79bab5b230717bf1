//! A record's contents: how they are read, how long they are kept, and who has a part in them.

use bytes::Bytes;
use prost::Message;

use super::id::Secret;
use crate::{
    proto::v1::{StoredAttempt, StoredRecord, stored_record::State},
    store::{Record, RecordEdit, new_version},
    time::{MINUTE, Micros},
};

/// However short its hold, so that a replica which lost the reply can still find out that it was written.
pub const SHORTEST_LIFE: Micros = MINUTE;

/// Past this many, a check's repeats are not told apart, and its charges are never given back.
const MOST_ATTEMPTS: usize = 16;

impl StoredRecord {
    /// With what its store has added to it. None if it makes no sense.
    pub(super) fn read(stored: &Record) -> Option<Self> {
        let mut record = Self::decode(stored.contents.clone()).ok()?;
        if record.charged_at == 0 && record.state() == State::Open {
            let mut receipts = stored.receipts.iter();
            record.charges.retain_mut(|charge| {
                let Some(receipt) = receipts.next() else { return false };
                charge.add_receipt(receipt, stored.written_at);
                receipt.is_charged || charge.estimate == 0
            });
        }
        for moment in [&mut record.admitted_at, &mut record.charged_at, &mut record.renewed_at] {
            if *moment == 0 {
                *moment = stored.written_at;
            }
        }
        Some(record)
    }

    /// What stores it, or deletes it if nobody needs it any more.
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

    /// Whether its call stands admitted.
    pub(super) fn is_admitted(&self) -> bool {
        matches!(self.state(), State::Open | State::Settled)
    }

    /// Whether an id with this secret can settle it. Only an address that follows from a request id can
    /// be worked out, so only the record that gives such an id out asks for more.
    pub(super) fn accepts(&self, secret: &[u8]) -> bool {
        self.id_rest.is_empty() || self.attempts.iter().any(|attempt| attempt.secret == secret)
    }

    /// Enters an attempt, or changes its entry.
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

    /// Keeps only what a repeat needs.
    pub(super) fn close(&mut self, state: State) {
        self.set_state(state);
        (self.charges, self.priced_names, self.amounts) = Default::default();
    }
}
