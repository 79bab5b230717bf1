//! What has paid for one window's usage, so that a refund can go back to where it came from.
//!
//! A refund undoes the latest draws rather than its own call's. So the result is as if the call had cost less
//! from the start, and a high estimate does not make the calls beside it spend credit for good. A refund does
//! not reach past an expiry in that way, or it would turn credit that has expired into credit that has not. Nor does
//! it undo a later draw under a lower limit, until the usage is low enough for that limit to have room.

use std::ops::Range;

use crate::time::Micros;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The window's own limit.
    Limit,
    /// Nothing has paid. A settle has gone past both the limit and the credit.
    Overrun,
    Grant {
        grant: u64,
        expires: Micros,
    },
}

impl Source {
    /// The order in which credit is spent. An overrun comes last.
    pub(super) fn order(self) -> (Micros, u64) {
        match self {
            Self::Limit => (0, 0),
            Self::Grant { grant, expires } => (expires, grant),
            Self::Overrun => (Micros::MAX, 0),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Draw {
    pub source: Source,
    pub amount: u64,
    pub at: Micros,
    /// The limit that had no room for it. It is 0 in a draw on the limit itself.
    pub limit: u64,
}

#[derive(Clone, Copy)]
pub struct Refund {
    pub amount: u64,
    /// The window's usage after the refund.
    pub used: u64,
    /// When its call was admitted, and under which limit.
    pub at: Micros,
    pub limit: u64,
}

/// Oldest first, with at most one draw on each source under each limit between two expiries. The window's own
/// limit has paid for all the usage before the first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Draws(Vec<Draw>);

impl Draws {
    /// Reads the stored form, in which a draw is its grant, that grant's expiry, its amount, its time and its
    /// limit. The grant 0 stands for the limit if its expiry is 0, and otherwise for an overrun.
    pub fn read(stored: &[u64]) -> Option<Self> {
        let (draws, []) = stored.as_chunks() else { return None };
        let draw = |&[grant, expires, amount, at, limit]: &[u64; 5]| {
            let source = match (grant, expires) {
                (0, 0) => Source::Limit,
                (0, _) => Source::Overrun,
                _ => Source::Grant { grant, expires },
            };
            Draw { source, amount, at, limit }
        };
        Some(Self(draws.iter().map(draw).collect()))
    }

    pub fn stored(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|&Draw { source, amount, at, limit }| match source {
            Source::Limit => [0, 0, amount, at, limit],
            Source::Overrun => [0, 1, amount, at, limit],
            Source::Grant { grant, expires } => [grant, expires, amount, at, limit],
        })
    }

    pub fn credit_used(&self) -> u64 {
        self.sum(|source| matches!(source, Source::Grant { .. }))
    }

    /// The part of the window's usage that credit has not paid for.
    pub fn own_part_of(&self, used: u64) -> u64 {
        used.saturating_sub(self.credit_used())
    }

    pub fn overrun(&self) -> u64 {
        self.sum(|source| source == Source::Overrun)
    }

    pub(super) fn remove_overrun(&mut self) {
        self.0.retain(|draw| draw.source != Source::Overrun);
    }

    /// Returns the span from the last expiry by `at` to the first one after it. `others` are the expiries of
    /// the grants that may have no draw here.
    pub(super) fn span_between_expiries(
        &self,
        others: impl Iterator<Item = Micros>,
        at: Micros,
    ) -> Range<Micros> {
        let own = self.0.iter().filter_map(|draw| match draw.source {
            Source::Grant { expires, .. } => Some(expires),
            Source::Limit | Source::Overrun => None,
        });
        own.chain(others).fold(0..Micros::MAX, |span, expiry| match expiry <= at {
            true => span.start.max(expiry)..span.end,
            false => span.start..span.end.min(expiry),
        })
    }

    /// Adds a draw as the latest of its `span`.
    pub(super) fn add(&mut self, mut new: Draw, span: &Range<Micros>) {
        if new.amount == 0 || new.source == Source::Limit && self.count_before(span.end) == 0 {
            return;
        }
        let is_alike = |draw: &Draw| {
            (draw.source, draw.limit) == (new.source, new.limit) && span.contains(&draw.at)
        };
        if let Some(position) = self.0.iter().rposition(is_alike) {
            let earlier = self.0.remove(position);
            (new.amount, new.at) = (new.amount + earlier.amount, new.at.max(earlier.at));
        }
        self.0.insert(self.count_before(span.end), new);
    }

    /// Undoes the draws for a refund. Returns what each source gets.
    pub(super) fn take(&mut self, refund: Refund, next_expiry: Micros) -> Vec<(Source, u64)> {
        let is_since_call = |draw: &Draw| draw.source != Source::Limit && draw.at >= refund.at;
        let is_under_lower_limit = |draw: &Draw| is_since_call(draw) && draw.limit < refund.limit;
        let end = self.count_before(next_expiry);
        // These come first, since a larger limit may have been drawn on after them.
        let mut since_call: Vec<_> =
            (0..end).filter(|&position| is_since_call(&self.0[position])).collect();
        // A grant that was given after the call may be due to be spent before the one that the call drew on.
        since_call.sort_by_key(|&position| self.0[position].source.order());
        // Room in the limit lasts for the whole window, so it can take over any later draw.
        let start = self.0[..end].iter().rposition(|draw| draw.source == Source::Limit);
        let before_expiry = start.map_or(0, |position| position + 1)..end;
        let (mut taken, mut rest) = (Vec::new(), refund.amount);
        for position in (0..self.0.len()).chain(before_expiry).chain(since_call).rev() {
            let draw = &mut self.0[position];
            let part = if is_under_lower_limit(draw) { 0 } else { rest.min(draw.amount) };
            (rest, draw.amount) = (rest - part, draw.amount - part);
            taken.extend((part > 0 && draw.source != Source::Limit).then_some((draw.source, part)));
        }

        let mut off_the_limit = refund.amount - taken.iter().map(|(_, part)| part).sum::<u64>();
        let mut beyond_limit = self.sum(|source| source != Source::Limit);
        for draw in self.0.iter_mut().rev().filter(|draw| is_under_lower_limit(draw)) {
            let room = (draw.limit + beyond_limit).saturating_sub(refund.used);
            let part = room.min(off_the_limit).min(draw.amount);
            (off_the_limit, beyond_limit) = (off_the_limit - part, beyond_limit - part);
            draw.amount -= part;
            taken.extend((part > 0).then_some((draw.source, part)));
        }
        self.0.retain(|draw| draw.amount > 0);
        taken
    }

    /// Moves up to `amount` of the latest draws that `is_wanted` picks to another source. Returns what each of
    /// their sources gets back.
    pub(super) fn move_to(
        &mut self,
        source: Source,
        mut amount: u64,
        is_wanted: impl Fn(&Draw) -> bool,
    ) -> Vec<(Source, u64)> {
        let mut parts = Vec::new();
        for draw in self.0.iter_mut().rev().filter(|draw| is_wanted(draw)) {
            let part = amount.min(draw.amount);
            (amount, draw.amount) = (amount - part, draw.amount - part);
            parts.extend((part > 0).then_some(Draw { amount: part, ..*draw }));
        }
        for part in &parts {
            let span = self.span_between_expiries(std::iter::once(source.order().0), part.at);
            self.add(Draw { source, ..*part }, &span);
        }
        self.0.retain(|draw| draw.amount > 0);
        parts.into_iter().map(|part| (part.source, part.amount)).collect()
    }

    fn count_before(&self, time: Micros) -> usize {
        self.0.iter().rposition(|draw| draw.at < time).map_or(0, |position| position + 1)
    }

    fn sum(&self, is_wanted: impl Fn(Source) -> bool) -> u64 {
        self.0.iter().filter(|draw| is_wanted(draw.source)).map(|draw| draw.amount).sum()
    }
}
