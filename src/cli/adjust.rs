//! `penstock adjust`, which corrects what a fixed window has used.

use anyhow::Result;

use super::{
    admin_client::AdminFlags, descriptors::DescriptorArg, manage::call_and_print,
    output::escape_controls,
};
use crate::{api::json, proto::v1};

#[derive(clap::Args)]
pub struct Flags {
    domain: String,

    /// A whole descriptor, or the budget's owner
    #[arg(value_name = "KEY=VALUE,...")]
    descriptor: DescriptorArg,

    /// The limit's name. It is needed with an owner [default: the rule's first limit]
    #[arg(long)]
    name: Option<String>,

    /// What to add to the window's usage, or below zero what to take off
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    amount: i64,

    /// An id, such as a ticket's number. Repeating the command with the same id changes nothing
    #[arg(long)]
    id: String,

    /// The window that was open on this date, or at this RFC 3339 time [default: now]
    #[arg(long, value_name = "DATE")]
    at: Option<String>,

    /// The reason, for the list of charges and the server's log
    #[arg(long, value_name = "TEXT")]
    reason: String,

    #[command(flatten)]
    admin: AdminFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let message = v1::Adjustment {
        domain: flags.domain,
        entries: flags.descriptor.0,
        name: flags.name.unwrap_or_default(),
        amount: flags.amount,
        id: flags.id,
        at: flags.at.unwrap_or_default(),
        reason: flags.reason,
    };
    let describe = |answer: v1::AdjustmentResponse| {
        let what = if answer.changed { "adjusted" } else { "already adjusted" };
        let (id, end) = (escape_controls(&answer.id), answer.window_end.unwrap_or_default());
        let (amount, used) = (message.amount, answer.used);
        Ok(format!("{what} by {amount} (id {id}): the window that ends at {end} has used {used}\n"))
    };
    call_and_print(&flags.admin, "POST", "/v1/adjustments", json::encode(&message)?, describe)
}
