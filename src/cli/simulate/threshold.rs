//! `--max-newly-denied`, which fails a run whose new policy denies too many calls.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::{
    cli::output::escape_controls,
    policy::PolicySet,
    simulate::{DescriptorSpec, Report},
};

#[derive(Clone, Copy)]
pub struct Percentage(f64);

impl FromStr for Percentage {
    type Err = &'static str;

    /// Only 0 may lack its sign, since 0.1 could mean either 0.1% or 10%.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().strip_suffix('%').or((text == "0").then_some(text));
        let number = number.and_then(|number| number.trim().parse().ok());
        let number = number.filter(|number| (0.0..=100.0).contains(number));
        number.map(Self).ok_or("expected a percentage from 0% to 100% with its sign, as in 0.1%")
    }
}

pub fn check(report: &Report, Percentage(most): Percentage) -> Result<()> {
    let (change, new) =
        report.change.as_ref().zip(report.outcomes.last()).context("--against is missing")?;
    let name = escape_controls(&new.name);
    // A wrong `--descriptor` or `--domain` would otherwise pass any policy.
    ensure!(
        !new.rules.is_empty(),
        "no call matches a rule of {name}, so this run cannot show what that policy denies"
    );
    // So would a misspelt amount.
    if let Some(free) = new.missing_amounts.iter().find(|missing| missing.is_all) {
        bail!(
            "no call has an amount that {:?} prices, so this run cannot show what {name} denies: give the trace a column for {}",
            free.limit,
            escape_controls(&free.names.join(" or "))
        );
    }
    let (denied, calls) = (change.net_denied, report.calls);
    let share = denied as f64 * 100.0 / calls as f64;
    ensure!(
        share <= most,
        "{name} newly denies {denied} of {calls} calls ({}%), and --max-newly-denied allows {most}%",
        (share * 1e4).ceil() / 1e4
    );
    Ok(())
}

/// Fails if a `--descriptor` can match no rule, since the limits that it was meant for would go untried.
pub fn check_descriptors(specs: &[DescriptorSpec], policies: [&PolicySet; 2]) -> Result<()> {
    let rules = || policies.iter().flat_map(|policy| &policy.rules);
    for spec in specs {
        ensure!(
            rules().any(|rule| spec.has_keys_of(rule)),
            "no rule of either policy has the keys `{}`, so correct that --descriptor or remove it",
            escape_controls(&spec.keys())
        );
    }
    Ok(())
}
