//! Descriptors as people type them: `k=v,k=v`.

use std::collections::HashMap;

use anyhow::ensure;

use crate::{
    policy::Entry,
    proto::v1,
    telemetry::{parse_entries, shown_entries},
};

#[derive(Clone)]
pub struct DescriptorArg(pub Vec<v1::Entry>);

impl std::str::FromStr for DescriptorArg {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |Entry { key, value, .. }| v1::Entry { key, value };
        Ok(Self(parse_entries(text)?.into_iter().map(entry).collect()))
    }
}

impl DescriptorArg {
    pub fn entries(&self) -> Vec<Entry> {
        crate::api::read_entries(self.0.clone())
    }

    pub fn shown(&self) -> String {
        super::output::escape_controls(&shown_entries(&self.entries(), |_| false))
    }
}

/// A call, as the arguments of a command.
#[derive(clap::Args)]
pub struct CallArguments {
    pub domain: String,
    /// One argument for each descriptor
    #[arg(value_name = "KEY=VALUE,...", required = true)]
    pub descriptors: Vec<DescriptorArg>,
}

impl CallArguments {
    pub fn request(&self, cost: Option<u64>) -> v1::CheckRequest {
        let descriptor = |argument: &DescriptorArg| v1::Descriptor {
            entries: argument.0.clone(),
            cost,
            refund: false,
        };
        let descriptors = self.descriptors.iter().map(descriptor).collect();
        v1::CheckRequest { domain: self.domain.clone().into(), descriptors, ..Default::default() }
    }
}

/// A call, or with `--name` one limit of each of its descriptors or owners.
#[derive(clap::Args)]
pub struct BudgetArguments {
    domain: String,
    /// One argument for each descriptor or, with --name, for each owner
    #[arg(value_name = "KEY=VALUE,...", required_unless_present = "name")]
    descriptors: Vec<DescriptorArg>,
    /// Only this limit. You can then give just the entries of its `by`, in place of a whole descriptor
    #[arg(long)]
    name: Option<String>,
}

impl BudgetArguments {
    /// Returns the call and the limit's name, which is empty if none was given.
    pub fn into_call(self) -> (CallArguments, String) {
        let Self { domain, mut descriptors, name } = self;
        // The owner of a limit with `by: []` has no entries.
        descriptors.extend(descriptors.is_empty().then(|| DescriptorArg(Vec::new())));
        (CallArguments { domain, descriptors }, name.unwrap_or_default())
    }
}

#[derive(clap::Args)]
pub struct CostFlags {
    /// What each descriptor costs. A cost of 0 only reads the budgets [default: 1]
    #[arg(long, value_name = "N")]
    cost: Option<u64>,

    /// An amount for limits with a price list, as in input_tokens=1000. You can repeat it
    #[arg(long, value_name = "NAME=N", value_parser = read_amount)]
    amount: Vec<(String, u64)>,
}

impl CostFlags {
    pub fn request(&self, call: &CallArguments) -> anyhow::Result<v1::CheckRequest> {
        let mut amounts = HashMap::new();
        for (name, amount) in &self.amount {
            ensure!(
                amounts.insert(name.clone(), *amount).is_none(),
                "--amount {name} is given twice"
            );
        }
        Ok(v1::CheckRequest { amounts, ..call.request(self.cost) })
    }
}

fn read_amount(text: &str) -> Result<(String, u64), &'static str> {
    let amount =
        text.rsplit_once('=').and_then(|(name, number)| Some((name.into(), number.parse().ok()?)));
    amount.ok_or("expected a name and a whole number, as in input_tokens=1000")
}
