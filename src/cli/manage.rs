//! `penstock reset` and `penstock override`, which change a caller's budgets and limits.

mod import;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use prost::Name;

use super::{
    admin_client::{AdminFlags, ChangeFlags},
    descriptors::{BudgetArguments, DescriptorArg},
    output::{escape_controls, print, table},
};
use crate::{
    api::{json, sort_overrides},
    proto::v1,
};

const PATH: &str = "/v1/overrides";

#[derive(clap::Args)]
pub struct ResetFlags {
    #[command(flatten)]
    call: BudgetArguments,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(clap::Args)]
pub struct OverrideFlags {
    #[command(subcommand)]
    command: OverrideCommand,
    #[command(flatten)]
    change: ChangeFlags,
}

#[derive(clap::Subcommand)]
enum OverrideCommand {
    /// Give a descriptor, or a budget's owner, other numbers for one limit
    Set {
        #[arg(requires = "target")]
        domain: String,
        #[command(flatten)]
        target: TargetArguments,
        /// The number in place of the policy's `limit`
        #[arg(long, value_name = "N", required_unless_present = "burst")]
        limit: Option<u64>,
        /// The number in place of a token_bucket's or gcra's `burst`
        #[arg(long, value_name = "N")]
        burst: Option<u64>,
        /// How long it lasts, as in 30d [default: until removed]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<String>,
    },
    /// Show the overrides in force
    List,
    /// Print the overrides as JSON Lines, which `import` reads
    Export,
    /// Set the overrides in a file. If any line is bad, none is set
    Import {
        /// JSON Lines, or - for standard input
        file: PathBuf,
    },
    /// Remove an override, so that the policy's number applies again
    Remove {
        #[arg(required_unless_present = "id", requires = "target")]
        domain: Option<String>,
        #[command(flatten)]
        target: TargetArguments,
        /// The listed id, in place of a descriptor
        #[arg(long, conflicts_with_all = ["domain", "name"])]
        id: Option<String>,
    },
}

#[derive(clap::Args)]
#[group(id = "target")]
struct TargetArguments {
    /// A whole descriptor or, with --name, just the entries of that limit's `by`
    #[arg(value_name = "KEY=VALUE,...")]
    descriptor: Option<DescriptorArg>,
    /// Which of the rule's limits [default: its first]
    #[arg(long)]
    name: Option<String>,
    /// Read the entries as an owner, even if they are a whole descriptor too
    #[arg(long, requires = "name")]
    owner: bool,
}

pub fn reset(flags: ResetFlags) -> Result<()> {
    let ((call, name), ChangeFlags { reason, admin }) = (flags.call.into_call(), flags.change);
    let descriptors = call.request(None).descriptors;
    let request =
        v1::ResetRequest { domain: call.domain, descriptors, name, reason, ..Default::default() };
    call_and_print(
        &admin,
        "POST",
        "/v1/reset",
        json::encode(&request)?,
        |answer: v1::ResetResponse| {
            Ok(format!("reset: {}\n", escape_controls(&answer.reset.join(", "))))
        },
    )
}

pub fn manage_override(OverrideFlags { command, change }: OverrideFlags) -> Result<()> {
    let ChangeFlags { reason, admin } = change;
    let naming = |domain: String, target: TargetArguments| v1::Override {
        domain,
        entries: target.descriptor.map(|argument| argument.0).unwrap_or_default(),
        name: target.name.unwrap_or_default(),
        owner: target.owner.then_some(true),
        reason: reason.clone(),
        ..v1::Override::default()
    };
    match command {
        OverrideCommand::Set { domain, target, limit, burst, ttl } => {
            let message = v1::Override { limit, burst, ttl, ..naming(domain, target) };
            call_and_print(&admin, "POST", PATH, json::encode(&message)?, |set: v1::Override| {
                let covers = set.covers.iter().map(|words| format!("It covers {words}."));
                let covers: String = covers.map(|line| escape_controls(&line) + "\n").collect();
                Ok(overrides_table(vec![set]) + &covers)
            })
        }
        OverrideCommand::List => {
            let overrides = list(&admin)?;
            if admin.client.json {
                print(json::encode(&v1::OverrideList { overrides })?)
            } else {
                print(overrides_table(overrides))
            }
        }
        OverrideCommand::Export => {
            list(&admin)?.iter().try_for_each(|one| print(json::encode(one)?))
        }
        OverrideCommand::Import { file } => import::import(&admin, &file, reason),
        OverrideCommand::Remove { domain, target, id } => {
            let message = v1::Override {
                id: id.unwrap_or_default(),
                ..naming(domain.unwrap_or_default(), target)
            };
            call_and_print(
                &admin,
                "DELETE",
                PATH,
                json::encode(&message)?,
                |answer: v1::RemoveOverrideResponse| {
                    ensure!(answer.removed, "there is no such override");
                    Ok("removed\n".to_owned())
                },
            )
        }
    }
}

pub fn call_and_print<M: Name + Default>(
    admin: &AdminFlags,
    method: &str,
    path: &str,
    request: Vec<u8>,
    describe: impl FnOnce(M) -> Result<String>,
) -> Result<()> {
    let reply = admin.client.call(&admin.admin_addr, method, path, request)?;
    if admin.client.json { print(reply) } else { print(describe(json::decode(&reply)?)?) }
}

/// Fetches all overrides. Each is decoded separately, since the list may exceed the limits on a message.
fn list(admin: &AdminFlags) -> Result<Vec<v1::Override>> {
    #[derive(serde::Deserialize)]
    struct List<'a> {
        #[serde(borrow)]
        overrides: Vec<&'a serde_json::value::RawValue>,
    }
    let reply = admin.client.call(&admin.admin_addr, "GET", PATH, Vec::new())?;
    let list: List = serde_json::from_slice(&reply)?;
    let overrides = list.overrides.iter().map(|one| json::decode(one.get().as_bytes()));
    let mut overrides: Vec<_> = overrides.collect::<Result<_, _>>()?;
    sort_overrides(&mut overrides);
    Ok(overrides)
}

fn overrides_table(overrides: Vec<v1::Override>) -> String {
    if overrides.is_empty() {
        return "no overrides\n".to_owned();
    }
    let row = |entry: v1::Override| {
        let expires = entry.expires.map(|at| prost_types::Timestamp { nanos: 0, ..at }.to_string());
        let limit = match (entry.limit, entry.burst) {
            (Some(limit), Some(burst)) => format!("{limit}, burst {burst}"),
            (None, Some(burst)) => format!("burst {burst}"),
            (limit, None) => limit.unwrap_or_default().to_string(),
        };
        let kind = if entry.owner() { "owner " } else { "" };
        [
            entry.domain,
            format!("{kind}{}", DescriptorArg(entry.entries).shown()),
            entry.name,
            limit,
            expires.unwrap_or("never".into()),
            entry.id,
        ]
    };
    table(
        ["domain", "descriptor", "name", "limit", "expires", "id"],
        3..4,
        overrides.into_iter().map(row),
    )
}
