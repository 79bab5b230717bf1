//! `penstock reset` and `penstock override`

use anyhow::{Result, ensure};
use prost::Name;

use super::{
    admin_client::AdminFlags,
    descriptors::{CallArguments, Typed},
    output::{plain, print, table},
};
use crate::{api::json, proto::v1};

#[derive(clap::Args)]
pub struct ResetFlags {
    #[command(flatten)]
    call: CallArguments,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Args)]
pub struct OverrideFlags {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Give one descriptor a different number for one of its limits
    Set {
        domain: String,
        #[arg(value_name = "KEY=VALUE,...")]
        descriptor: Typed,
        /// The number in place of the policy's `limit`
        #[arg(long, value_name = "N")]
        limit: u64,
        /// Which of the rule's limits [default: its first]
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts, as in 30d [default: until removed]
        #[arg(long, value_name = "DURATION")]
        ttl: Option<String>,
    },
    /// Show the overrides in force
    List,
    /// Go back to the policy's number
    Remove {
        #[arg(required_unless_present = "id", requires = "descriptor")]
        domain: Option<String>,
        #[arg(value_name = "KEY=VALUE,...")]
        descriptor: Option<Typed>,
        /// Which of the rule's limits [default: its first]
        #[arg(long)]
        name: Option<String>,
        /// The listed id, in place of a descriptor
        #[arg(long, conflicts_with_all = ["domain", "name"])]
        id: Option<String>,
    },
}

pub fn reset(flags: ResetFlags) -> Result<()> {
    let request = json::encode(&flags.call.request(None))?;
    ask(&flags.admin, "POST", "/v1/reset", request, |answer: v1::ResetResponse| {
        Ok(format!("reset: {}\n", plain(&answer.reset.join(", "))))
    })
}

pub fn manage_override(OverrideFlags { verb, admin }: OverrideFlags) -> Result<()> {
    const PATH: &str = "/v1/overrides";
    let about =
        |domain: Option<String>, descriptor: Option<Typed>, name: Option<String>| v1::Override {
            domain: domain.unwrap_or_default(),
            entries: descriptor.map(|typed| typed.0).unwrap_or_default(),
            name: name.unwrap_or_default(),
            ..v1::Override::default()
        };
    match verb {
        Verb::Set { domain, descriptor, limit, name, ttl } => {
            let message = v1::Override {
                limit: Some(limit),
                ttl,
                ..about(Some(domain), Some(descriptor), name)
            };
            ask(&admin, "POST", PATH, json::encode(&message)?, |set| Ok(listing(vec![set])))
        }
        Verb::List => {
            ask(&admin, "GET", PATH, Vec::new(), |all: v1::OverrideList| Ok(listing(all.overrides)))
        }
        Verb::Remove { domain, descriptor, name, id } => {
            let message =
                v1::Override { id: id.unwrap_or_default(), ..about(domain, descriptor, name) };
            ask(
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

fn ask<M: Name + Default>(
    admin: &AdminFlags,
    method: &str,
    path: &str,
    request: Vec<u8>,
    describe: impl FnOnce(M) -> Result<String>,
) -> Result<()> {
    let reply = admin.access.call(&admin.admin_addr, method, path, request)?;
    if admin.access.json { print(reply) } else { print(describe(json::decode(&reply)?)?) }
}

fn listing(overrides: Vec<v1::Override>) -> String {
    if overrides.is_empty() {
        return "no overrides\n".to_owned();
    }
    let row = |one: v1::Override| {
        let expires = one.expires.map(|at| prost_types::Timestamp { nanos: 0, ..at }.to_string());
        let limit = one.limit.unwrap_or_default().to_string();
        [
            one.domain,
            Typed(one.entries).shown(),
            one.name,
            limit,
            expires.unwrap_or("never".into()),
            one.id,
        ]
    };
    table(
        ["domain", "descriptor", "name", "limit", "expires", "id"],
        3..4,
        overrides.into_iter().map(row),
    )
}
