//! Turns a request into the items that the stores must decide. It counts and charges nothing.

mod callers_rate;
mod item;
mod targets;

use std::{num::NonZeroU16, sync::Arc};

use foldhash::HashMap;

use self::callers_rate::CallersRate;
pub use self::targets::plan_targets;
use super::{
    Applied, Decision, Descriptor, Limiter, Matched, Request, Rules, decision::in_force::InForce,
    owner, queueing::Ticket,
};
use crate::{
    algorithm::{Action, MAX_LIMIT, Wait},
    features::{
        notify,
        overrides::{DescriptorDigests, limiter::Numbers},
        pricing::Amounts,
    },
    policy::{BudgetKey, Domain, HeaderFamilies, Limit, Owners, Rule},
    store::{BudgetId, Call, Item, Label, StoreId},
};

/// Returns a provisional decision that allows the request, and a call with an item for each limit.
pub fn plan<'r>(limiter: &Limiter, rules: &'r Rules, request: &Request) -> (Decision<'r>, Call) {
    let domain = rules.policy.domain(&request.domain);
    let matched = |descriptor: &Descriptor| {
        let (rule, shadow) = domain
            .filter(|_| !descriptor.is_instruction())
            .map(|domain| rules.policy.find_with_shadow(domain, &descriptor.entries))
            .unwrap_or_default();
        let shadow = shadow.map(|rule| (rule, 0));
        Matched { rule, shadow, unlimited: false, ignored_override: false, limits: 0..0 }
    };
    let mut descriptors: Vec<_> = request.descriptors.iter().map(matched).collect();

    let mut planner = Planner::new(limiter, rules, request, domain);

    for (asked, matched) in request.descriptors.iter().zip(&descriptors) {
        // A rule's `replaces` is ignored when a caller's limit has taken the place of its first limit.
        if let Some(rule) = matched.rule.filter(|rule| !rule.replaces.is_empty())
            && !matches!(planner.callers_rate(Some(rule), asked), Some(CallersRate::Bare(_)))
        {
            planner.replace_for(rule);
        }
        matched.shadow.inspect(|(rule, _)| planner.replace_for(rule));
    }
    for (index, (asked, matched)) in request.descriptors.iter().zip(&mut descriptors).enumerate() {
        let rate = planner.callers_rate(matched.rule, asked).filter(|_| domain.is_some());
        let start = planner.limits.len();
        if let Some(domain) = domain.filter(|_| matched.rule.is_some() || rate.is_some()) {
            planner.add_descriptor(domain, matched.rule, asked, rate, index);
        }
        if let Some((domain, (rule, from))) = domain.zip(matched.shadow.as_mut()) {
            *from = planner.limits.len();
            planner.add_descriptor(domain, Some(rule), asked, None, index);
        }
        matched.limits = start..planner.limits.len();
        matched.ignored_override = asked.rate.is_some() && rate.is_none();
        matched.unlimited =
            rate.is_none() && matched.rule.is_some_and(|rule| rule.limits.is_empty());
    }
    planner.finish(domain, descriptors)
}

struct Planner<'r, 'l> {
    limiter: &'l Limiter,
    rules: &'r Rules,
    /// The limit names that `replaces` switches off, each with whether that applies only to shadows.
    replaced: HashMap<&'r str, bool>,
    request: &'l Request,
    refunds: bool,
    /// Collected when the first limit with a price list needs them.
    amounts: Option<Amounts>,
    ticket: Ticket,
    /// The total cost that the items so far ask of each budget.
    asked: HashMap<BudgetId, u64>,
    repeats_possible: bool,
    /// The stores whose overrides this replica has not read yet.
    unread: Vec<StoreId>,
    limits: Vec<Applied<'r>>,
    items: Vec<Item>,
}

/// What a rule asks the rate-limit headers to show.
#[derive(Clone, Copy)]
struct Shown {
    headers: HeaderFamilies,
    with_prices: bool,
}

impl Shown {
    fn by(rule: &Rule) -> Self {
        Self { headers: rule.headers, with_prices: rule.asks_for_headers }
    }
}

/// A limit that is about to be added, with the budget that it draws on.
struct Found<'r> {
    key: BudgetKey,
    limit: InForce<'r>,
    overridden: Option<Numbers>,
}

impl<'r> Found<'r> {
    fn new(key: BudgetKey, limit: &'r Limit, overridden: Option<Numbers>) -> Self {
        let changed =
            |numbers: Numbers| InForce::changed(limit.with_numbers(numbers.limit, numbers.burst));
        Self { key, limit: overridden.map_or(InForce::AsWritten(limit), changed), overridden }
    }

    /// For a limit that the caller has set.
    fn changed(limit: Limit, owners: &mut Owners) -> Self {
        Self { key: owners.key(&limit), limit: InForce::changed(limit), overridden: None }
    }
}

impl<'r, 'l> Planner<'r, 'l> {
    fn new(
        limiter: &'l Limiter,
        rules: &'r Rules,
        request: &'l Request,
        domain: Option<&Domain>,
    ) -> Self {
        // Check this before looking up any override, since a store's overrides may arrive in between.
        let unread = limiter.overrides.unread_stores();
        Self {
            limiter,
            rules,
            replaced: HashMap::default(),
            request,
            amounts: None,
            refunds: domain.is_some_and(|domain| domain.refunds),
            ticket: Ticket::Unneeded,
            asked: HashMap::default(),
            repeats_possible: request.descriptors.len() > 1,
            unread,
            limits: Vec::with_capacity(request.descriptors.len()),
            items: Vec::with_capacity(request.descriptors.len()),
        }
    }

    fn finish(
        self,
        domain: Option<&'r Domain>,
        descriptors: Vec<Matched<'r>>,
    ) -> (Decision<'r>, Call) {
        let Self { limiter, request, limits, items, ticket, amounts, unread, .. } = self;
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
        for item in call.items.iter_mut().filter(|item| unread.contains(&item.place.store)) {
            item.handling.lacks_overrides = true;
        }
        (decision, call)
    }

    fn replace_for(&mut self, rule: &'r Rule) {
        for replaced in &rule.replaces {
            *self.replaced.entry(&replaced.name).or_insert(true) &= replaced.only_if_shadow;
        }
    }

    fn is_replaced(&self, limit: &Limit) -> bool {
        let only_if_shadow = limit.name.as_ref().and_then(|name| self.replaced.get(&**name));
        only_if_shadow.is_some_and(|&only_if_shadow| limit.shadow || !only_if_shadow)
    }

    fn callers_rate(&self, rule: Option<&'r Rule>, descriptor: &Descriptor) -> Option<CallersRate> {
        let rate = callers_rate::valid(descriptor)?;
        let Some((rule, first)) = rule.and_then(|rule| Some((rule, rule.limits.first()?))) else {
            return Some(CallersRate::Bare(rate));
        };
        let mut owners = Owners::new(&rule.domain, &descriptor.entries, &rule.path);
        if self.find(rule, first, descriptor, &mut owners, &mut None).overridden.is_some() {
            return None;
        }
        Some(CallersRate::on(first, rate, self.is_reported(first)))
    }

    /// Finds a limit's budget, and applies any operator's override. `digests` caches hashes across the
    /// descriptor's limits.
    fn find(
        &self,
        rule: &Rule,
        limit: &'r Limit,
        descriptor: &Descriptor,
        owners: &mut Owners,
        digests: &mut Option<DescriptorDigests>,
    ) -> Found<'r> {
        let (overrides, store) = (&self.limiter.overrides, self.rules.store_of(limit));
        if !overrides.may_have_any(store) {
            return Found::new(owners.key(limit), limit, None);
        }
        let digests = digests
            .get_or_insert_with(|| DescriptorDigests::new(rule, &descriptor.entries, owners));
        let key = owners.key(limit);
        Found::new(key, limit, overrides.find(store, digests.keys(limit, key)))
    }

    fn add_descriptor(
        &mut self,
        domain: &Domain,
        rule: Option<&'r Rule>,
        descriptor: &Descriptor,
        rate: Option<CallersRate>,
        index: usize,
    ) {
        let headers = rule.map_or(Shown { headers: domain.headers, with_prices: false }, Shown::by);
        let owners_for = |path| Owners::new(&domain.name, &descriptor.entries, path);
        // A caller's limit may have the same period, and so the same budget, as another of the rule's limits.
        self.repeats_possible |= rate.is_some();
        let is_displaced = matches!(rate, Some(CallersRate::Bare(_)));
        if let Some(CallersRate::Bare(rate)) = rate {
            self.add(
                Found::changed(Limit::bare(rate), &mut owners_for(&[])),
                headers,
                descriptor,
                None,
                None,
            );
        }
        let Some(rule) = rule else { return };
        let in_quota = rule.quota_mode && !descriptor.refund;
        let quota = NonZeroU16::new(index as u16 + 1).filter(|_| in_quota);
        let is_patterned = rule.shares_threshold || rule.has_groups;
        let (mut owners, mut digests) =
            (owners_for(if is_patterned { &rule.path } else { &[] }), None);
        for (place, limit) in rule.limits.iter().enumerate().skip(is_displaced.into()) {
            if self.is_replaced(limit) {
                continue;
            }
            // A quota that passes excuses the other quotas, and a shadow must not have that effect.
            let quota = quota.filter(|_| !limit.is_added_shadow());
            let rate = rate.filter(|_| place == 0);
            let found = match rate {
                Some(CallersRate::Instead(rate)) => {
                    Found::changed(limit.with_rate(rate.limit, rate.period), &mut owners)
                }
                _ => self.find(rule, limit, descriptor, &mut owners, &mut digests),
            };
            self.add(found, headers, descriptor, quota, Some((rule, &owners)));
            self.label_last(rule, &owners, Some(limit.rate.limit));

            if let Some(CallersRate::Beside(rate)) = rate {
                let extra = Found::changed(callers_rate::beside(limit, rate), &mut owners);
                self.add(extra, headers, descriptor, quota, None);
            }
        }
    }

    fn is_reported(&self, limit: &Limit) -> bool {
        self.limiter.shared.catalog.get(self.rules.store_of(limit)).has_ledger
            && limit.rate.algorithm.kind().has_window_totals()
            && !limit.shadow
    }

    /// Labels the last item for usage reports, if its store keeps them. `policy_limit` is `None` if it depends on
    /// entries that were not given. Without an override, the report then keeps the limit that it has.
    fn label_last(&mut self, rule: &Rule, owners: &Owners, policy_limit: Option<u64>) {
        let applied = self
            .limits
            .last()
            .filter(|applied| self.is_reported(&applied.limit) && !applied.has_no_price);
        if let Some((item, applied)) = self.items.last_mut().zip(applied) {
            item.place.label = Some(Arc::new(Label {
                domain: rule.domain.clone(),
                name: applied.limit.public_name.clone(),
                owner: owner::name(owners, &applied.limit, &rule.secrets),
                calendar: applied.calendar().cloned(),
                granted: Some(applied.granted),
                may_be_stale: policy_limit.is_none() && applied.overridden.is_none(),
                overridden: applied.overridden.map(|numbers| {
                    let with_grants =
                        |limit: u64| limit.saturating_add(applied.granted).min(MAX_LIMIT);
                    (numbers.key, policy_limit.map(with_grants))
                }),
                is_suspended: applied.overridden.is_some_and(Numbers::suspends),
                spends_credit: applied.limit.charge != Action::ChargeAlways
                    && applied.limit.lease.is_none(),
                notify: notify::shares_of(&self.limiter.shared, &applied.limit).cloned(),
            }));
        }
    }
}
