//! Builds the row that a ledger lists for each charge of a record.

use std::collections::{BTreeMap, HashMap};

use serde_json::json;

use crate::{
    algorithm::{Action, MAX_USED},
    limiter::{Decision, Request, owner},
    proto::v1::{StoredCharge, StoredRecord},
    store::{Charge, ChargeState, Item, Origin},
};

/// The row of a charge that is about to be made for `item`. None if it is not to be listed.
pub fn new_row(
    request: &Request,
    decision: &Decision,
    record: &StoredRecord,
    charge: &StoredCharge,
    item: &Item,
) -> Option<Charge> {
    if charge.label.is_none() || charge.is_fixed && charge.estimate == 0 {
        return None;
    }
    let descriptor = charge.descriptor_index as usize;
    let secrets = &decision.descriptors[descriptor].rule?.secrets;
    let sign = if item.params().action == Action::Refund { -1 } else { 1 };
    Some(Charge {
        id: Charge::new_id(),
        at: None,
        state: if charge.is_fixed { ChargeState::Settled } else { ChargeState::Reserved },
        cost: sign * bounded(charge.estimate),
        hold: record.hold,
        amounts: amounts_of(record, &HashMap::new()),
        origin: Origin::New {
            entries: owner::entries_as_json(&request.descriptors[descriptor].entries, secrets),
            request_id: request.request_id.clone(),
            reason: None,
        },
    })
}

/// The new contents of a charge's row, if it has one. `amounts` replace those that the check gave.
pub fn changed_row(
    record: &StoredRecord,
    charge: &StoredCharge,
    state: ChargeState,
    cost: u64,
    amounts: &HashMap<String, u64>,
) -> Option<Charge> {
    (charge.row != 0).then(|| Charge {
        id: charge.row,
        at: Some(record.admitted_at),
        state,
        cost: bounded(cost),
        hold: record.hold,
        amounts: amounts_of(record, amounts),
        origin: Origin::Listed { cost: bounded(charge.estimate) },
    })
}

fn amounts_of(record: &StoredRecord, actual: &HashMap<String, u64>) -> String {
    json!(record.amounts.iter().chain(actual).collect::<BTreeMap<_, _>>()).to_string()
}

fn bounded(cost: u64) -> i64 {
    cost.min(MAX_USED) as i64
}
