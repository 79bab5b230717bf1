//! One window's usage in order of time, and what has paid for each part of it.
//!
//! A settle changes the segment that its call was admitted in, and everything from there on is paid for again. So the
//! result is as if the call had had its real cost from the start.

use smallvec::SmallVec;

use super::Change;
use crate::time::Micros;

/// Past this many segments, usage joins an earlier one that is alike, so that calls under two plans in turn cannot
/// make the list grow without end.
const MOST_IN_ORDER: usize = 64;

/// What one grant has paid.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Draw {
    pub grant: u64,
    pub expires: Micros,
    pub amount: u64,
}

/// Usage under one limit, during which no grant was given and none expired.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Segment {
    pub starts: Micros,
    limit: u64,
    /// How many grants the budget had had.
    pub grants: u64,
    used: u64,
    /// The part of `used` that the limit has paid for.
    own: u64,
    pub draws: SmallVec<[Draw; 2]>,
}

impl Segment {
    pub fn beyond_limit(&self) -> u64 {
        self.used - self.own
    }

    /// Returns the part of `amount` that the segment lacks.
    fn subtract(&mut self, amount: u64) -> u64 {
        let part = amount.min(self.used);
        self.used -= part;
        amount - part
    }

    fn credit_used(&self) -> u64 {
        self.draws.iter().map(|draw| draw.amount).sum()
    }

    /// What neither the limit nor credit has paid for.
    fn overrun(&self) -> u64 {
        self.beyond_limit() - self.credit_used()
    }
}

/// Oldest first. Usage from before the budget first had credit is in no segment, and counts against the limit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draws(Vec<Segment>);

impl Draws {
    /// Reads the stored form, in which a draw is its grant, that grant's expiry and its amount, followed by its
    /// segment's start, limit and number of grants. The grant 0 stands for the limit if its expiry is 0, and
    /// otherwise for an overrun.
    pub fn read(stored: &[u64]) -> Option<Self> {
        let (all, []) = stored.as_chunks::<6>() else { return None };
        let read_segment = |parts: &[[u64; 6]]| {
            let [.., starts, limit, grants] = parts[0];
            let mut segment = Segment { starts, limit, grants, ..Segment::default() };
            for &[grant, expires, amount, ..] in parts {
                segment.used += amount;
                match (grant, expires) {
                    (0, 0) => segment.own += amount,
                    (0, _) => {}
                    _ => segment.draws.push(Draw { grant, expires, amount }),
                }
            }
            segment
        };
        Some(Self(all.chunk_by(|a, b| a[3..] == b[3..]).map(read_segment).collect()))
    }

    pub fn stored(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|segment| {
            let unpaid = |expires, amount| Draw { grant: 0, expires, amount };
            let parts = [unpaid(0, segment.own), unpaid(1, segment.overrun())].into_iter();
            let parts = parts.chain(segment.draws.iter().copied()).filter(|draw| draw.amount > 0);
            parts.flat_map(|Draw { grant, expires, amount }| {
                [grant, expires, amount, segment.starts, segment.limit, segment.grants]
            })
        })
    }

    pub fn credit_used(&self) -> u64 {
        self.0.iter().map(Segment::credit_used).sum()
    }

    pub fn overrun(&self) -> u64 {
        self.0.iter().map(Segment::overrun).sum()
    }

    pub(super) fn remove_overrun(&mut self) {
        self.0.iter_mut().for_each(|segment| segment.used -= segment.overrun());
        self.remove_empty();
    }

    pub(super) fn remove_empty(&mut self) {
        self.0.retain(|segment| segment.used > 0);
    }

    pub(super) fn segments_from(&mut self, position: usize) -> &mut [Segment] {
        &mut self.0[position..]
    }

    /// Adds usage that has yet to be paid for. Returns its segment's position. `expiries` are those of the grants that
    /// may have no draw here.
    pub(super) fn add(
        &mut self,
        Change { before, after, at, limit, .. }: Change,
        grants: u64,
        expiries: impl Iterator<Item = Micros>,
    ) -> usize {
        let drawn = self.0.iter().flat_map(|segment| &segment.draws).map(|draw| draw.expires);
        let last_expiry = drawn.chain(expiries).filter(|&expiry| expiry <= at).max().unwrap_or(0);
        let is_alike = |segment: &Segment| {
            (segment.limit, segment.grants) == (limit, grants) && segment.starts >= last_expiry
        };
        let end = self.count_started_by(at);
        let alike = self.0[..end].iter().rposition(is_alike);
        let alike = alike.filter(|&position| position + 1 == end || self.0.len() >= MOST_IN_ORDER);
        let position = alike.unwrap_or_else(|| {
            self.0.insert(end, Segment { starts: at, limit, grants, ..Segment::default() });
            end
        });
        self.0[position].used += after - before;
        position
    }

    /// Takes usage off its call's segment, and what that lacks off the others. Returns the position from which the
    /// segments must be paid for again.
    pub(super) fn subtract(&mut self, Change { before, after, at, limit, .. }: Change) -> usize {
        let before_first = self.used_before_first(before);
        let end = self.count_started_by(at);
        let under_limit = (0..end).rev().filter(|&position| self.0[position].limit == limit);
        let of_call = under_limit.max_by_key(|&position| self.0[position].starts);
        let (mut rest, mut first) = (before - after, self.0.len());
        for position in of_call.into_iter().chain((0..end).rev()) {
            rest = self.0[position].subtract(rest);
            first = first.min(position);
            if rest == 0 {
                return first;
            }
        }
        let rest = rest.saturating_sub(before_first);
        self.0.iter_mut().rfold(rest, |rest, segment| segment.subtract(rest));
        0
    }

    /// Lets the limit pay for as much as it can of each segment from `first` on. `used` is the window's usage.
    pub(super) fn pay_from_limit(&mut self, first: usize, used: u64) {
        let earlier: u64 = self.0[..first].iter().map(|segment| segment.own).sum();
        let mut own = self.used_before_first(used) + earlier;
        for segment in &mut self.0[first..] {
            segment.own = segment.used.min(segment.limit.saturating_sub(own));
            own += segment.own;
        }
    }

    fn used_before_first(&self, used: u64) -> u64 {
        used.saturating_sub(self.0.iter().map(|segment| segment.used).sum())
    }

    fn count_started_by(&self, time: Micros) -> usize {
        self.0.partition_point(|segment| segment.starts <= time)
    }
}
