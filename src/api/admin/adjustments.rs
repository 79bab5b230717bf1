//! `/v1/adjustments`: lets an operator add to or subtract from a fixed window's usage.

use tonic::Status;

use super::{
    audit::{Author, Change},
    overrides::timestamp,
    report::{TIME_FORM, invalid, read_timestamp, shown_time},
    target,
};
use crate::{
    algorithm::MAX_USED,
    api::{
        reply::{self, Reply},
        request::unavailable,
    },
    limiter::{AdjustError, Adjusted, Adjustment, Limiter},
    proto::v1,
};

const MAX_ID_BYTES: usize = 128;
const MAX_REASON_BYTES: usize = 512;

pub async fn adjust(
    limiter: &Limiter,
    actor: &str,
    message: v1::Adjustment,
) -> Result<Reply, Status> {
    let (adjustment, rules) = (read(&message)?, limiter.shared.rules());
    let v1::Adjustment { domain, entries, name, id, .. } = &message;
    let target = target::find_window(&rules.policy, domain, entries, name)?;
    let Adjusted { is_new, window_end, used } =
        limiter.adjust(&rules, &target, adjustment).await.map_err(refusal)?;
    if is_new {
        let change = Change {
            id: Some(id),
            old: used.checked_add_signed(-adjustment.amount),
            new: Some(used),
            window_end: Some(shown_time(window_end)),
            ..target::change(&target)
        };
        Author { actor, reason: Some(adjustment.reason) }.log("usage adjusted", change);
    }
    let window_end = Some(timestamp(window_end));
    reply::message(&v1::AdjustmentResponse { id: id.clone(), changed: is_new, window_end, used })
}

fn read(message: &v1::Adjustment) -> Result<Adjustment<'_>, Status> {
    if !(1..=MAX_USED).contains(&message.amount.unsigned_abs()) {
        let rule = format!("must be from -{MAX_USED} to {MAX_USED}, and not 0");
        return Err(invalid("amount", &rule));
    }
    let at = (!message.at.is_empty())
        .then(|| read_timestamp(&message.at).ok_or_else(|| invalid("at", TIME_FORM)));
    Ok(Adjustment {
        id: read_text("id", &message.id, MAX_ID_BYTES)?,
        amount: message.amount,
        at: at.transpose()?,
        reason: read_text("reason", &message.reason, MAX_REASON_BYTES)?,
    })
}

fn read_text<'t>(field: &str, text: &'t str, most: usize) -> Result<&'t str, Status> {
    match text {
        _ if text.trim().is_empty() => Err(invalid(field, "is missing")),
        _ if text.len() > most => Err(invalid(field, &format!("has at most {most} bytes"))),
        _ if text.contains(char::is_control) => {
            Err(invalid(field, "must have no control characters"))
        }
        _ => Ok(text),
    }
}

fn refusal(error: AdjustError) -> Status {
    match error {
        AdjustError::Store(failure) => unavailable(failure),
        AdjustError::Future | AdjustError::TooOld => Status::invalid_argument(error.to_string()),
        _ => Status::failed_precondition(error.to_string()),
    }
}
