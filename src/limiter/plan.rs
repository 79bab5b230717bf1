//! From a request to the items that the store must decide. It counts and charges nothing.

use std::{num::NonZeroU16, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::{
    Applied, Decision, Descriptor, Limiter, Matched, Request, Rules, in_force::InForce, owner,
    queueing::Ticket,
};
use crate::{
    algorithm::{
        Action, Algorithm, Check, Demand, Guard, Kind, MAX_LIMIT, MAX_PERIOD, Mark, Rate, Reading,
        Terms, Wait,
    },
    policy::{Amounts, BudgetKey, Domain, HeaderFamilies, Limit, Owners, Rule},
    store::{BudgetId, Call, Handling, Item, Label, Place},
    time::{self, MILLISECOND, Micros},
};

/// A decision that so far allows the call, and an item for each of its limits.
pub fn plan<'r>(limiter: &Limiter, rules: &'r Rules, request: &Request) -> (Decision<'r>, Call) {
    let domain = rules.policy.domain(&request.domain);
    let matched = |descriptor: &Descriptor| Matched {
        rule: domain
            .filter(|_| !descriptor.is_instruction())
            .and_then(|domain| rules.policy.find(domain, &descriptor.entries)),
        unlimited: false,
        ignored_override: false,
        limits: 0..0,
    };
    let mut descriptors: Vec<_> = request.descriptors.iter().map(matched).collect();

    // A rule that an override has displaced replaces nothing.
    let replacing = request.descriptors.iter().zip(&descriptors).filter_map(|(asked, matched)| {
        matched.rule.filter(|rule| !is_displaced(Some(rule), asked))
    });
    let mut planner = Planner {
        limiter,
        rules,
        replaced: replacing.flat_map(|rule| &rule.replaces).map(|name| &**name).collect(),
        request,
        amounts: None,
        refunds: domain.is_some_and(|domain| domain.refunds),
        ticket: Ticket::Unneeded,
        asked: HashMap::default(),
        repeats_possible: request.descriptors.len() > 1,
        limits: Vec::with_capacity(descriptors.len()),
        items: Vec::with_capacity(descriptors.len()),
    };

    for (index, (asked, matched)) in request.descriptors.iter().zip(&mut descriptors).enumerate() {
        let rate = valid_override(asked).filter(|_| domain.is_some() && !asked.is_instruction());
        let start = planner.limits.len();
        if let Some(domain) = domain.filter(|_| matched.rule.is_some() || rate.is_some()) {
            planner.add_descriptor(domain, matched.rule, asked, index);
        }
        matched.limits = start..planner.limits.len();
        matched.ignored_override = asked.rate.is_some() && rate.is_none();
        matched.unlimited =
            rate.is_none() && matched.rule.is_some_and(|rule| rule.limits.is_empty());
    }
    let Planner { limits, items, ticket, amounts, .. } = planner;
    let mut call = Call::of(items);
    let (allowed, waived, retry, reservation) = (true, false, Wait::NONE, None);
    let decision = Decision {
        allowed,
        retry,
        delay: 0,
        waived,
        reservation,
        domain,
        descriptors,
        limits,
        amounts: amounts.unwrap_or_default(),
        ticket,
    };
    if let Some(quirks) = &limiter.shared.quirks {
        quirks.plan(request, &decision, &mut call);
    }
    (decision, call)
}

fn valid_override(descriptor: &Descriptor) -> Option<Rate> {
    let rate = descriptor.rate.filter(|rate| (1..=MAX_PERIOD).contains(&rate.period))?;
    Some(Rate { algorithm: Algorithm::Classic, limit: rate.limit, period: rate.period })
}

/// Whether an override stands bare in the place of the rule's first limit, as it does in
/// envoyproxy/ratelimit, rather than giving that limit new numbers.
fn is_displaced(rule: Option<&Rule>, descriptor: &Descriptor) -> bool {
    let first = rule.and_then(|rule| rule.limits.first());
    valid_override(descriptor).is_some() && first.is_none_or(Limit::is_classic)
}

fn guard_for(limit: &Limit, terms: &Terms, patience: Micros) -> Option<Guard> {
    let schedule = limit.block.as_ref().filter(|_| terms.action != Action::Refund)?.clone();
    // A queue that is not full still denies a caller who cannot wait.
    let is_hurried = matches!(limit.rate.algorithm, Algorithm::LeakyBucket { max_delay } if patience < max_delay);
    Some(Guard { schedule, can_offend: terms.is_affordable() && !is_hurried })
}

struct Planner<'r, 'l> {
    limiter: &'l Limiter,
    rules: &'r Rules,
    replaced: HashSet<&'r str>,
    request: &'l Request,
    refunds: bool,
    /// Gathered once a limit prices them.
    amounts: Option<Amounts>,
    ticket: Ticket,
    /// What the call so far asks of each budget.
    asked: HashMap<BudgetId, u64>,
    repeats_possible: bool,
    limits: Vec<Applied<'r>>,
    items: Vec<Item>,
}

impl<'r> Planner<'r, '_> {
    fn add_descriptor(
        &mut self,
        domain: &Domain,
        rule: Option<&'r Rule>,
        descriptor: &Descriptor,
        index: usize,
    ) {
        let headers = rule.map_or(domain.headers, |rule| rule.headers);
        let in_quota = rule.is_some_and(|rule| rule.quota_mode) && !descriptor.refund;
        let quota = NonZeroU16::new(index as u16 + 1).filter(|_| in_quota);
        let owners = |path| Owners::new(&domain.name, &descriptor.entries, path);
        let patterned = rule.filter(|rule| rule.shares_threshold || rule.has_groups);
        let mut own = owners(patterned.map_or(&[], |rule| &rule.path));
        let overrides = &self.limiter.overrides;
        let overridden = (!overrides.is_empty()).then(|| own.descriptor_digest());
        let mut limits = rule.into_iter().flat_map(|rule| &*rule.limits).map(|limit| {
            let key = overridden.map(|digest| digest ^ limit.override_tag);
            match key.and_then(|key| overrides.get(key)) {
                Some(number) => InForce::changed(limit.with_rate(number, limit.rate.period)),
                None => InForce::AsWritten(limit),
            }
        });

        let mut first = limits.next();
        if let Some(rate) = valid_override(descriptor) {
            // An override's period may be that of another of the rule's limits.
            self.repeats_possible = true;
            first = first.filter(|_| !is_displaced(rule, descriptor));
            first = first.map(|limit| InForce::changed(limit.with_rate(rate.limit, rate.period)));
            if first.is_none() {
                let bare = Limit::bare(rate);
                self.add(owners(&[]).key(&bare), InForce::changed(bare), headers, descriptor, None);
            }
        }
        for limit in first.into_iter().chain(limits) {
            if limit.name.as_ref().is_none_or(|name| !self.replaced.contains(&**name)) {
                self.add(own.key(&limit), limit, headers, descriptor, quota);
                self.label_last(domain, &own, rule.is_some_and(|rule| rule.redact));
                self.pool_last(rule, &own);
            }
        }
    }

    fn add(
        &mut self,
        key: BudgetKey,
        mut limit: InForce<'r>,
        headers: HeaderFamilies,
        descriptor: &Descriptor,
        quota: Option<NonZeroU16>,
    ) {
        let (is_overridden, granted) =
            (matches!(limit, InForce::Changed(_)), self.limiter.overrides.granted(key));
        if granted > 0 {
            limit.set_number(limit.rate.limit.saturating_add(granted).min(MAX_LIMIT));
        }
        let cost = self.cost_for(&limit, descriptor);
        let action = if descriptor.refund { Action::Refund } else { limit.charge };
        let store = self.rules.store_of(&limit);
        let mut ahead = 0;
        if self.repeats_possible && !descriptor.refund {
            let asked = self.asked.entry(BudgetId { key, store }).or_default();
            ahead = std::mem::replace(asked, asked.saturating_add(cost));
        }
        let demand = Demand {
            action,
            cost,
            ahead,
            patience: self.patience_for(&limit),
            shadow: limit.shadow,
        };
        let mut terms = Terms::new(&limit.rate, demand);
        let anchored = limit.anchor_entry.and_then(|position| {
            let given = &descriptor.entries[usize::from(position)].value;
            limit.calendar.as_ref()?.anchored_at(given).map(Box::new)
        });
        let calendar = anchored.as_deref().or(limit.calendar.as_ref());
        if let Some(calendar) = calendar {
            terms.edges = calendar.edges(self.limiter.chain.stores.get(store).now());
        }
        if terms.kind.has_permits() && !descriptor.refund {
            terms.mark = Some(Mark::new_permit());
        }
        self.items.push(Item {
            key,
            check: Check { terms, quota },
            guard: guard_for(&limit, &terms, demand.patience),
            pool: None,
            record: None,
            place: Place { store, classic_key: None, label: None },
            handling: Handling {
                on_failure: self.limiter.shared.failure_answer(&limit, store),
                lease: limit.lease,
                estimated: limit.hold.is_some(),
                is_too_far: false,
            },
        });
        self.limits.push(Applied {
            headers,
            cost,
            refund: descriptor.refund,
            // With a price list, all of the cost may come with the settle.
            reserves: !descriptor.refund
                && (cost > 0 || limit.prices.is_some() && descriptor.cost > 0),
            pays: false,
            reading: Reading::FITS,
            read_at: headers.x_ratelimit_epoch.then(|| self.limiter.chain.stores.get(store).now()),
            enforced: !limit.shadow,
            degraded: false,
            anchored,
            is_overridden,
            granted,
            limit,
        });
    }

    /// Puts the limit that was added last in the usage reports, if its store has them.
    fn label_last(&mut self, domain: &Domain, owners: &Owners, redact: bool) {
        let Some((item, applied)) = self.items.last_mut().zip(self.limits.last()) else { return };
        let (store, terms) = (self.limiter.shared.catalog.get(item.place.store), item.terms());
        if store.wants_labels && terms.kind == Kind::FixedWindow && !terms.shadow {
            item.place.label = Some(Arc::new(Label {
                domain: domain.name.clone(),
                name: applied.limit.public_name.clone(),
                owner: owner::name(owners, &applied.limit, redact),
                calendar: applied.calendar().cloned(),
                is_dated: false,
            }));
        }
    }

    /// Puts the limit that was added last in its pool, if it has one.
    fn pool_last(&mut self, rule: Option<&Rule>, owners: &Owners) {
        if let Some(((item, applied), rule)) =
            self.items.last_mut().zip(self.limits.last()).zip(rule)
            && applied.limit.pool.is_some()
        {
            item.pool =
                self.limiter.shared.adaptive_limits.pool_for(item, &applied.limit, rule, owners);
        }
    }

    fn cost_for(&mut self, limit: &Limit, descriptor: &Descriptor) -> u64 {
        match &limit.prices {
            _ if descriptor.cost == 0 || descriptor.refund && !self.refunds => 0,
            Some(prices) => {
                prices.cost_of(self.amounts.get_or_insert_with(|| self.request.all_amounts()))
            }
            None => limit.cost.unwrap_or(descriptor.cost),
        }
    }

    fn patience_for(&mut self, limit: &Limit) -> Micros {
        let queues = matches!(limit.rate.algorithm, Algorithm::LeakyBucket { .. }) && !limit.shadow;
        if !queues || self.request.no_wait {
            return Micros::MAX;
        }
        if matches!(self.ticket, Ticket::Unneeded) {
            self.ticket = self.limiter.shared.queueing.ticket();
        }
        match (&self.ticket, self.request.deadline) {
            (Ticket::Refused, _) => 0,
            // Whole milliseconds, so that calls with the same timeout have the same terms and batch well.
            (_, Some(deadline)) => time::micros(deadline - time::now()) / MILLISECOND * MILLISECOND,
            (_, None) => Micros::MAX,
        }
    }
}
