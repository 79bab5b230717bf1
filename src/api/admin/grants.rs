//! `/v1/grants`

use prost::Message;
use tonic::Status;

use super::{
    audit::{Author, Change},
    overrides::{check_room, timestamp},
    target::Target,
};
use crate::{
    algorithm::{Kind, MAX_LIMIT},
    api::{
        reply::{self, Reply},
        request::unavailable,
    },
    limiter::{Grant, Limiter},
    policy::Owners,
    proto::v1,
    store::Edit,
};

const MAX_ID_BYTES: usize = 128;
/// A decision sums them.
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
    let target = Target::find(&rules.policy, &message.domain, &message.entries, &message.name)?;
    let Target { rule, limit, entries, .. } = &target;
    let id = read_id(&message, action)?;
    let not_a_window =
        || Status::invalid_argument(format!("{} is not a fixed window", limit.public_name));
    if limit.rate.algorithm.kind() != Kind::FixedWindow {
        return Err(not_a_window());
    }
    let window = async || {
        let window = limiter.open_window(&rules, rule, entries, &limit.public_name).await;
        window.map_err(unavailable)?.ok_or_else(not_a_window)
    };
    let budget = Owners::new(&rule.domain, entries, &rule.path).key(limit);
    let key = Grant::key(budget, &id);
    // Another replica may have had this id a moment ago.
    overrides.catch_up().await.map_err(unavailable)?;
    let (before, earlier) = (window().await?, overrides.grant(key));

    let changed = match action {
        Action::Give => earlier.is_none(),
        Action::TakeBack => earlier.as_ref().is_some_and(|grant| grant.amount > 0),
    };
    let grant = earlier.unwrap_or(Grant { amount: message.amount, ends: before.ends });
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
        Action::Give if overrides.grants_to(budget) >= MAX_GRANTS_PER_BUDGET => {
            let cause = format!("this budget has {MAX_GRANTS_PER_BUDGET} grants already");
            return Err(Status::failed_precondition(cause));
        }
        _ => {
            // One that is taken back stays as a grant of nothing, so that its id is still known.
            let amount = if action == Action::Give { grant.amount } else { 0 };
            let description = v1::Override { grant: Some(id.clone()), ..target.description()? };
            let allowance = Grant { amount, ..grant }.allowance();
            let edited =
                overrides.edit(key, Edit::Set(allowance, &description.encode_to_vec())).await;
            check_room(edited.map_err(unavailable)?)?;
        }
    }
    // The grant stands even if its budget's store has just failed, so that is no error.
    let limit = window().await.ok().map(|window| window.limit);
    if changed {
        let (old, new) = (Some(before.limit), limit);
        let what = if action == Action::Give { "grant made" } else { "grant taken back" };
        let change = Change { id: Some(&id), old, new, ..target.change() };
        Author { actor, reason: message.reason.as_deref() }.log(what, change);
    }
    reply::message(&v1::GrantResponse {
        id,
        changed,
        amount: grant.amount,
        expires: Some(timestamp(grant.ends)),
        limit,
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
