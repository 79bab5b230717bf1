//! `penstock explain`, which says which rules and limits a call meets.

use std::{env, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use futures_util::FutureExt;

use super::{
    admin_client::AdminClient,
    descriptors::{BudgetArguments, CostFlags},
    output::{escape_controls, print, print_json, seconds},
};
use crate::{
    api::{explain, json},
    limiter::{ExplainedLimit, Explanation, Limiter},
    proto::v1,
    server::PolicyFiles,
    time::Clock,
};

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    call: BudgetArguments,

    #[command(flatten)]
    cost: CostFlags,

    /// Read this policy file or directory, instead of asking a server. There is then no verdict
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,

    /// Read the directory's subdirectories too
    #[arg(long)]
    recursive: bool,

    /// The server's admin listener [default: PENSTOCK_ADMIN_ADDR, or else 127.0.0.1:6070]
    #[arg(long, value_name = "ADDR")]
    admin_addr: Option<String>,

    #[command(flatten)]
    client: AdminClient,
}

pub fn run(flags: Flags) -> Result<()> {
    let (call, name) = flags.call.into_call();
    let v1::CheckRequest { descriptors, amounts, .. } = flags.cost.request(&call)?;
    let message = v1::ExplainRequest {
        domain: call.domain,
        descriptors,
        amounts,
        name,
        ..Default::default()
    };
    // The variable is not left to clap, since it would then win over `--config`.
    let usual = || env::var("PENSTOCK_ADMIN_ADDR").unwrap_or_else(|_| "127.0.0.1:6070".into());
    let address = flags.admin_addr.or_else(|| flags.config.is_none().then(usual));
    let explanation: Explanation = match address {
        Some(address) => serde_json::from_slice(&flags.client.call(
            &address,
            "POST",
            "/v1/explain",
            json::encode(&message)?,
        )?)?,
        None => {
            let policy =
                PolicyFiles::at(flags.config.unwrap_or_default(), flags.recursive).load()?;
            let limiter = Limiter::offline(policy, Clock::anchored())?;
            let explained = explain(&limiter, message, false).now_or_never();
            explained
                .context("no store is needed")?
                .map_err(|status| anyhow!("{}", status.message()))?
        }
    };
    if flags.client.json {
        return print_json(&explanation);
    }
    let mut lines = Vec::from_iter(verdict_line(&explanation));
    for explained in &explanation.descriptors {
        lines.push(explained.descriptor.clone());
        if let Some(cause) = &explained.inexact {
            lines.push(format!("  cannot be looked up: {cause}"));
            continue;
        }
        lines.extend(
            explained
                .levels
                .iter()
                .map(|level| format!("  {} matches `{}` at {}", level.entry, level.rule, level.at)),
        );
        lines.extend(explained.reason.iter().map(|reason| format!("  not limited: {reason}")));
        lines.extend(explained.limits.iter().flat_map(limit_lines));
        lines.extend(explained.advice.iter().map(|advice| format!("  note: {advice}")));
    }
    print(lines.iter().map(|line| escape_controls(line) + "\n").collect::<String>())
}

fn verdict_line(explanation: &Explanation) -> Option<String> {
    let is_exact = explanation.descriptors.iter().all(|descriptor| descriptor.inexact.is_none());
    let allowed = explanation.allowed.filter(|_| is_exact)?;
    let retry = explanation.retry_after.as_ref().and_then(|text| text.parse().ok());
    let mut limits = explanation.descriptors.iter().flat_map(|descriptor| &descriptor.limits);
    let has_no_price =
        limits.any(|limit| limit.no_price && Some(&limit.name) == explanation.denied_by.as_ref());
    Some(match (&explanation.denied_by, retry) {
        (None, _) => "allowed".to_owned(),
        (Some(name), _) if allowed => {
            format!("allowed under --shadow, though {name} would deny it")
        }
        (Some(name), Some(retry)) => format!("denied by {name}: retry in {}", seconds(retry)),
        (Some(name), None) if has_no_price => format!("denied by {name}: this call has no price"),
        (Some(name), None) => {
            format!("denied by {name}: this call costs more than the limit ever allows")
        }
    })
}

fn limit_lines(limit: &ExplainedLimit) -> impl Iterator<Item = String> {
    let overridden = match (limit.overridden, limit.overridden_for_owner) {
        (_, true) => " (overridden for its owner)",
        (true, false) => " (overridden)",
        (false, false) => "",
    };
    let prorated = limit.state.as_ref().and_then(|state| state.prorated_from);
    let state = limit.state.as_ref().map(|state| {
        let own = state.remaining.saturating_sub(state.credit);
        match state.reset_seconds.ceil() {
            0.0 => format!("    {own} of {} left", state.limit),
            seconds => format!("    {own} of {} left, full in {seconds} s", state.limit),
        }
    });
    let credit = limit.state.as_ref().filter(|state| state.credit > 0);
    let overspent = limit.state.as_ref().filter(|state| state.used > state.limit);
    let blocked = limit.state.as_ref().and_then(|state| state.blocked_seconds);
    let adapted = limit.state.as_ref().and_then(|state| Some((state.limit, state.ceiling?)));
    let share = limit.state.as_ref().and_then(|state| state.share);
    let over_share = limit.state.as_ref().filter(|state| state.over_share);
    let paused = limit.state.as_ref().filter(|state| state.paused);
    let lines = [
        Some(format!("  limit {} ({}): {}{overridden}", limit.name, limit.algorithm, limit.words)),
        state.or(limit.store_error.as_ref().map(|cause| format!("    state unknown: {cause}"))),
        limit
            .granted
            .map(|amount| format!("    {amount} of the limit is granted, until the window ends")),
        credit.map(|state| match state.remaining < state.credit {
            true => format!(
                "    {} of credit left, which the override of 0 keeps from being spent",
                state.credit
            ),
            false => format!("    {} of credit left", state.credit),
        }),
        prorated.map(|whole| {
            format!(
                "    the billing date has changed, so this window is short: a whole one has {whole}"
            )
        }),
        overspent.map(|state| format!("    {} used, which is over the limit", state.used)),
        blocked.map(|seconds| format!("    blocked for another {} s", seconds.ceil())),
        adapted.map(|(now, ceiling)| {
            format!("    the limit has adapted to {now}, of at most {ceiling}")
        }),
        share.map(|cost| {
            format!("    the pool is short, and this tenant's share is {cost} a period")
        }),
        over_share.map(|_| "    this tenant has had its share for now".to_owned()),
        paused.map(|_| "    a settle has paused it".to_owned()),
        limit.redis_key.as_ref().map(|key| format!("    Redis key {key}")),
    ];
    lines.into_iter().flatten()
}
