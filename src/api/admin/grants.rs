//! `/v1/grants`: raises one budget's limit until its window ends, gives it credit, or takes either back.

mod credit;

use prost::Message;
use tonic::Status;

use super::{
    audit::{Author, Change},
    overrides::{check_room, timestamp},
    target,
};
use crate::{
    algorithm::MAX_LIMIT,
    api::{
        reply::{self, Reply},
        request::unavailable,
    },
    features::{
        calendars::Calendar,
        overrides::{Address, Details, Grant},
    },
    limiter::Limiter,
    proto::v1,
};

const MAX_ID_BYTES: usize = 128;
/// Bounded because each decision sums its budget's grants.
const MAX_GRANTS_PER_BUDGET: usize = 1_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Give,
    TakeBack,
}

pub async fn grant(
    limiter: &Limiter,
    actor: &str,
    action: Action,
    message: v1::Grant,
) -> Result<Reply, Status> {
    let (rules, overrides) = (limiter.shared.rules(), &limiter.overrides);
    let (domain, name) = (&message.domain, &message.name);
    let target = target::find_window(&rules.policy, domain, &message.entries, name)?;
    let (limit, id) = (target.limit, read_id(&message, action)?);
    if !limit.rate.algorithm.kind().has_window_totals() {
        let cause = format!("{} is not a fixed window", limit.public_name);
        return Err(Status::invalid_argument(cause));
    }
    let window = async || limiter.open_window(&rules, &target).await.map_err(unavailable);
    let (store, budget) = (rules.store_of(limit), target.budget());
    let key = Grant::key(budget, &id);
    // Another replica may have just stored a grant with this id.
    overrides.refresh(store).await.map_err(unavailable)?;
    let earlier = overrides.grant(store, key);
    let asked =
        credit::Asked { limiter, rules: &rules, target: &target, id: &id, message: &message };
    if earlier.is_none() {
        if let Some(answer) = asked.answer(actor, action).await? {
            return reply::message(&answer);
        }
    } else if message.expires.is_some() && action == Action::Give {
        return Err(Status::failed_precondition("this `id` has been granted without `expires`"));
    }
    let before = window().await?;

    let changed = match action {
        Action::Give => earlier.is_none(),
        Action::TakeBack => earlier.as_ref().is_some_and(|grant| grant.amount > 0),
    };
    let now = overrides.of(store).now();
    let latest_end = now + limit.features.calendar.as_ref().map_or(0, Calendar::longest_window);
    let grant = earlier.unwrap_or(Grant {
        amount: message.amount,
        ends: before.ends.unwrap_or(latest_end),
        made_at: before.ends.is_none().then_some(now),
    });
    match action {
        Action::Give if grant.amount == 0 => {
            return Err(Status::failed_precondition(
                "the grant with this `id` has been taken back",
            ));
        }
        Action::Give if grant.amount != message.amount => {
            let cause = format!("this `id` has been granted with the amount {}", grant.amount);
            return Err(Status::failed_precondition(cause));
        }
        _ if !changed => {}
        Action::Give if overrides.grants_to(store, budget).len() >= MAX_GRANTS_PER_BUDGET => {
            let cause = format!("this budget has {MAX_GRANTS_PER_BUDGET} grants already");
            return Err(Status::failed_precondition(cause));
        }
        _ => {
            // A grant that is taken back is kept with the amount 0, so that its id is still known.
            let amount = if action == Action::Give { grant.amount } else { 0 };
            let description =
                v1::Override { grant: Some(id.clone()), ..target::description(&target)? };
            let allowance = Grant { amount, ..grant }.allowance();
            let details = Details { granted_at: grant.made_at, ..Details::default() };
            let address = Address { store, key, dated: None };
            let edited =
                overrides.set(address, allowance, details, &description.encode_to_vec()).await;
            check_room(edited.map_err(unavailable)?)?;
        }
    }
    // The grant is already stored, so failing to read the new limit is not an error.
    let limit = window().await.ok().and_then(|window| window.limit);
    if changed {
        let (old, new) = (before.limit, limit);
        let what = if action == Action::Give { "grant made" } else { "grant taken back" };
        let change = Change { id: Some(&id), old, new, ..target::change(&target) };
        Author { actor, reason: message.reason.as_deref() }.log(what, change);
    }
    reply::message(&v1::GrantResponse {
        id,
        changed,
        amount: grant.amount,
        expires: grant.made_at.is_none().then(|| timestamp(grant.ends)),
        limit,
        credit: None,
    })
}

fn read_id(message: &v1::Grant, action: Action) -> Result<String, Status> {
    let cause = match action {
        _ if message.id.len() > MAX_ID_BYTES => format!("`id` has at most {MAX_ID_BYTES} bytes"),
        Action::TakeBack if message.id.is_empty() => "`id` is missing".to_owned(),
        Action::Give if !(1..=MAX_LIMIT).contains(&message.amount) => {
            format!("`amount` must be from 1 to {MAX_LIMIT}")
        }
        _ if message.id.is_empty() => return Ok(format!("{:016x}", fastrand::u64(..))),
        _ => return Ok(message.id.clone()),
    };
    Err(Status::invalid_argument(cause))
}
