//! `/v1/customer`: one customer's budgets, with their overrides, grants, credit and latest charges.

use std::{io, slice, sync::Arc};

use futures_util::future::join_all;
use serde::Serialize;
use serde_json::json;
use tonic::Status;

use super::{
    Charge, Credit, JSON_TYPE, charges, credits,
    status::allowances::{self, Row},
    target::{check_exact, without_secret},
};
use crate::{
    api::{
        direct::read_entries,
        listing::{self, STATUS_LISTINGS},
        reply::Reply,
        request,
    },
    features::credit::CreditQuery,
    limiter::{Descriptor, ExplainedLimit, Limiter, Request, Rules, Shared},
    policy::{Entry, Owners, Target},
    proto::v1,
    store::{ChargeQuery, Failure, Item},
    telemetry::shown_entries,
    time::Micros,
};

const MAX_BUDGETS: usize = 32;
const CHARGES: usize = 10;
/// The grants of credit that are read for each budget, oldest first. Those with something left are listed.
const CREDITS_READ: usize = 1_000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Budget {
    owner: String,
    limit: ExplainedLimit,
    /// The limit depends on entries that were not given, such as a plan. So its figures in `limit` may be another's.
    depends_on_call: bool,
    /// None unless a ledger keeps the budget and could be read.
    ledger: Option<Ledger>,
    ledger_error: Option<String>,
    #[serde(skip)]
    owner_entries: Vec<Entry>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Ledger {
    /// The limit that the open window's latest call found. None if it has had none.
    latest_limit: Option<u64>,
    credits: Vec<Credit>,
    charges: Vec<Charge>,
}

pub async fn customer(
    limiter: &Arc<Limiter>,
    message: v1::CustomerRequest,
) -> Result<Reply, Status> {
    let (rules, name) = (limiter.shared.rules(), message.domain);
    let given = Descriptor::costing(read_entries(message.entries), 0);
    let asked = Request::new(name.clone().into(), vec![given]);
    request::check(&asked)?;
    let (policy, mut entries) = (&rules.policy, asked.descriptors[0].entries.clone());
    let unknown = || policy.trail(name.as_bytes(), &[]).miss.unwrap_or_default();
    let domain =
        policy.domain(name.as_bytes()).ok_or_else(|| Status::invalid_argument(unknown()))?;
    check_exact(policy, &name, &entries)?;
    domain.keys.normalize(&mut entries);

    let found = policy.budgets_of(domain, &entries, MAX_BUDGETS);
    let budgets = join_all(found.targets.iter().map(|target| read(limiter, &rules, target))).await;
    let budgets = Vec::from_iter(budgets.into_iter().flatten());
    let incomplete =
        found.incomplete.iter().map(|(name, keys)| json!({ "name": &**name, "needs": keys }));
    let hide = |entry: &Entry| as_stored(&rules, &name, &entry.key, &entry.value);
    let entries = Vec::from_iter(entries.iter().map(hide));
    let mut answer = json!({
        "customer": shown_entries(&entries, |_| false),
        "budgets": budgets,
        "incomplete": Vec::from_iter(incomplete),
        "isCut": found.is_cut,
    });
    let (task_limiter, rules) = (limiter.clone(), rules.clone());
    let write = move |out: &mut dyn io::Write, _: &Shared| {
        let is_own = |row: &Row| row.domain == name && is_customers(row, &entries, &budgets);
        let [overrides, grants] = allowances::list(&task_limiter, &rules.policy, is_own);
        (answer["overrides"], answer["grants"]) = (json!(overrides), json!(grants));
        writeln!(out, "{answer}")
    };
    listing::write(&limiter.shared, &STATUS_LISTINGS, JSON_TYPE, write).await
}

/// Returns an entry as an override's description has it.
fn as_stored(rules: &Rules, domain: &str, key: &[u8], value: &[u8]) -> Entry {
    let is_secret = rules.policy.secrets_of(domain).covers(key);
    Entry::new(key.to_vec().into(), without_secret(&value.to_vec().into(), is_secret))
}

/// Whether an override or grant names this customer, or is on one of its budgets.
fn is_customers(row: &Row, customer: &[Entry], budgets: &[Budget]) -> bool {
    let has_all = |entries: &[Entry]| entries.iter().all(|entry| row.entries.contains(entry));
    let is_on = |Budget { limit, owner_entries, .. }: &Budget| {
        limit.name == row.name && has_all(owner_entries) && (row.owner || !owner_entries.is_empty())
    };
    has_all(customer) || budgets.iter().any(is_on)
}

async fn read(limiter: &Limiter, rules: &Rules, target: &Target<'_>) -> Option<Budget> {
    let Target { rule, limit, entries, .. } = target;
    let descriptor = Descriptor::costing(entries.clone(), 0);
    let request = Request::new(rule.domain.to_string().into(), vec![descriptor]);
    let mut explanation = limiter.explain(rules, &request, slice::from_ref(target), true).await;
    let (item, holds_for_all) = limiter.item_for(rules, target);
    let ledger = read_ledger(limiter, rules, &item).await;
    let mut owner_entries = Vec::new();
    Owners::new(&rule.domain, &target.descriptor(), &rule.path).describe(limit, |key, value| {
        owner_entries.push(as_stored(rules, &rule.domain, key, value))
    });
    Some(Budget {
        owner: shown_entries(&owner_entries, |_| false),
        limit: explanation.descriptors.pop()?.limits.pop()?,
        depends_on_call: !holds_for_all,
        ledger_error: ledger.as_ref().err().map(ToString::to_string),
        ledger: ledger.ok().flatten(),
        owner_entries,
    })
}

async fn read_ledger(
    limiter: &Limiter,
    rules: &Rules,
    item: &Item,
) -> Result<Option<Ledger>, Failure> {
    let backend = &limiter.shared.catalog.get(item.place.store).backend;
    let (Some(label), Some(ledger), Some(credit)) =
        (&item.place.label, backend.ledger(), backend.credit())
    else {
        return Ok(None);
    };
    let now = limiter.stores()[item.place.store.position()].now();
    let (domain, name, owner) =
        (label.domain.to_string(), Some(label.name.to_string()), Some(label.owner.clone()));
    let window = ledger.first_window_ending_after(item.key.digest, now).await?;
    let of_credit = CreditQuery {
        domain: domain.clone(),
        name: name.clone(),
        owner: owner.clone(),
        after: None,
        most: CREDITS_READ,
    };
    let (state, times, after, most) = (None, 0..Micros::MAX, None, CHARGES);
    let latest =
        ChargeQuery { domain, name, owner, state, times, after, most, is_newest_first: true };
    let (grants, latest) = (credit.list(of_credit).await?, ledger.charges(latest).await?);
    let is_secret = |key: &[u8]| rules.policy.secrets_of(&label.domain).covers(key);
    let unspent = grants.into_iter().filter(|grant| grant.left > 0);
    Ok(Some(Ledger {
        latest_limit: window.filter(|window| window.starts <= now).map(|window| window.limit),
        credits: unspent.map(|grant| credits::shown(grant, is_secret)).collect(),
        charges: latest.into_iter().filter_map(|row| charges::shown(row, is_secret).ok()).collect(),
    }))
}
