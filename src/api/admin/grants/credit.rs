//! The grants that are credit. They share their budget's ids with the grants that end with a window.

use tonic::Status;

use super::Action;
use crate::{
    api::{
        admin::{
            audit::{Author, Change},
            overrides::timestamp,
            report::{invalid, read_bound, shown_time},
            target,
        },
        request::unavailable,
    },
    features::credit::{CreditEdit, CreditRefusal, CreditResult, NEVER},
    limiter::{Limiter, Rules},
    policy::Target,
    proto::v1,
    time::Micros,
};

pub struct Asked<'a> {
    pub limiter: &'a Limiter,
    pub rules: &'a Rules,
    pub target: &'a Target<'a>,
    pub id: &'a str,
    pub message: &'a v1::Grant,
}

impl Asked<'_> {
    /// Returns None if the message is not about credit, and its id has not been used for any.
    pub async fn answer(
        &self,
        actor: &str,
        action: Action,
    ) -> Result<Option<v1::GrantResponse>, Status> {
        let Self { limiter, rules, target, id, message } = *self;
        let edit = self.read_edit(action)?;
        let result = limiter.change_credit(rules, target, id, edit).await.map_err(unavailable)?;
        let CreditResult { changed, amount, expires, before, left } = match result {
            Err(CreditRefusal::Unknown) => return Ok(None),
            Err(refusal @ CreditRefusal::HasExpired) => {
                return Err(Status::invalid_argument(refusal.to_string()));
            }
            Err(refusal) => return Err(Status::failed_precondition(refusal.to_string())),
            Ok(_) if edit == CreditEdit::Look => {
                return Err(Status::failed_precondition(
                    "this `id` has been granted with `expires`",
                ));
            }
            Ok(result) => result,
        };
        let expires = Some(expires).filter(|&time| time != NEVER);
        if changed {
            let what = if action == Action::Give { "credit granted" } else { "credit taken back" };
            let (old, new, expires) = (Some(before), Some(left), expires.map(shown_time));
            let change = Change { id: Some(id), old, new, expires, ..target::change(target) };
            Author { actor, reason: message.reason.as_deref() }.log(what, change);
        }
        let (id, expires, credit) = (id.to_owned(), expires.map(timestamp), Some(left));
        Ok(Some(v1::GrantResponse { id, changed, amount, expires, limit: None, credit }))
    }

    fn read_edit(&self, action: Action) -> Result<CreditEdit, Status> {
        let expires = match (action, &self.message.expires) {
            (Action::TakeBack, _) => return Ok(CreditEdit::TakeBack),
            (Action::Give, None) => return Ok(CreditEdit::Look),
            (Action::Give, Some(text)) => read_expiry(text.trim())?,
        };
        if self.id.contains(char::is_control) {
            return Err(invalid("id", "must have no control characters"));
        }
        match self.limiter.why_no_credit(self.rules, self.target) {
            Some(cause) => Err(Status::failed_precondition(cause)),
            None => Ok(CreditEdit::Give { amount: self.message.amount, expires }),
        }
    }
}

fn read_expiry(text: &str) -> Result<Micros, Status> {
    let time = if text.eq_ignore_ascii_case("never") { Some(NEVER) } else { read_bound(text) };
    time.ok_or_else(|| {
        invalid(
            "expires",
            "must be never, a date such as 2027-02-01, or an RFC 3339 time, before the year 9999",
        )
    })
}
