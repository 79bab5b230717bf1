//! `penstock grant`, which raises one budget's limit until its window ends, or gives it credit.

use anyhow::Result;

use super::{
    admin_client::ChangeFlags, descriptors::DescriptorArg, manage::call_and_print,
    output::escape_controls,
};
use crate::{api::json, proto::v1};

#[derive(clap::Args)]
pub struct Flags {
    domain: String,
    /// A whole descriptor or, with --name, just the entries of that limit's `by`
    #[arg(value_name = "KEY=VALUE,...", required_unless_present = "name")]
    descriptor: Option<DescriptorArg>,

    /// Which of the rule's limits [default: its first]
    #[arg(long)]
    name: Option<String>,

    /// What to add to the limit
    #[arg(long, value_name = "N", required_unless_present = "take_back")]
    amount: Option<u64>,

    /// An id, such as an order's number. Repeating the command with the same id changes nothing
    #[arg(long)]
    id: Option<String>,

    /// Make it credit, which outlives the window and expires then: never, a date's start in UTC, or an RFC 3339
    /// time
    #[arg(long, value_name = "never|DATE", conflicts_with = "take_back")]
    expires: Option<String>,

    /// Take back the grant with this --id
    #[arg(long, requires = "id", conflicts_with = "amount")]
    take_back: bool,

    #[command(flatten)]
    change: ChangeFlags,
}

pub fn run(flags: Flags) -> Result<()> {
    let message = v1::Grant {
        domain: flags.domain,
        entries: flags.descriptor.map(|argument| argument.0).unwrap_or_default(),
        name: flags.name.unwrap_or_default(),
        amount: flags.amount.unwrap_or_default(),
        id: flags.id.unwrap_or_default(),
        reason: flags.change.reason,
        expires: flags.expires,
    };
    let describe = |answer: v1::GrantResponse| {
        let amount = answer.amount;
        let grant = match (answer.credit, answer.expires) {
            (None, None) => format!("{amount} until the open window ends"),
            (None, Some(at)) => format!("{amount} until {at}"),
            (Some(_), None) => format!("{amount} of credit that never expires"),
            (Some(_), Some(at)) => format!("{amount} of credit until {at}"),
        };
        let what = match (flags.take_back, answer.changed) {
            (false, true) => format!("granted {grant}"),
            (false, false) => format!("already granted {grant}"),
            (true, true) => format!("took back {amount}"),
            (true, false) if answer.credit.is_some() => "already taken back".to_owned(),
            (true, false) => anyhow::bail!("there is no such grant"),
        };
        let limit = answer.limit.map(|limit| format!(": the limit is {limit}"));
        let credit = answer.credit.map(|credit| format!(": the budget has {credit} of credit"));
        Ok(format!(
            "{what} (id {}){}\n",
            escape_controls(&answer.id),
            credit.or(limit).unwrap_or_default()
        ))
    };
    let method = if flags.take_back { "DELETE" } else { "POST" };
    call_and_print(&flags.change.admin, method, "/v1/grants", json::encode(&message)?, describe)
}
