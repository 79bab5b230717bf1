//! Descriptors as people type them: `k=v,k=v`.

use std::collections::HashMap;

use anyhow::ensure;
use bytes::Bytes;

use crate::{policy::Entry, proto::v1, telemetry::shown_entries};

#[derive(Clone)]
pub struct DescriptorArg(pub Vec<v1::Entry>);

impl std::str::FromStr for DescriptorArg {
    type Err = String;

    /// `\,`, `\=` and `\\` stand for those characters.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut entries = Vec::new();
        let mut key = None;
        let mut word = String::new();
        let mut characters = text.chars().chain([',']).peekable();
        while let Some(character) = characters.next() {
            match character {
                '\\' => {
                    word.push(characters.next_if(|next| ",=\\".contains(*next)).unwrap_or('\\'))
                }
                '=' if key.is_none() => {
                    key = Some(Bytes::from(std::mem::take(&mut word).trim().to_owned()))
                }
                ',' if key.is_none() && word.starts_with('…') => {
                    return Err(
                        "this descriptor has been cut short: give all its entries".to_owned()
                    );
                }
                ',' => {
                    let cause =
                        || format!("{word:?} is not KEY=VALUE; write a comma in a value as \\,");
                    let key = key.take().filter(|key| !key.is_empty()).ok_or_else(cause)?;
                    entries.push(v1::Entry { key, value: std::mem::take(&mut word).into() });
                }
                _ => word.push(character),
            }
        }
        key.is_none()
            .then_some(Self(entries))
            .ok_or("a descriptor cannot end in a lone \\".to_owned())
    }
}

impl DescriptorArg {
    pub fn entries(&self) -> Vec<Entry> {
        crate::api::read_entries(self.0.clone())
    }

    pub fn shown(&self) -> String {
        super::output::escape_controls(&shown_entries(&self.entries(), false))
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
    /// Only this limit. The entries of its `by` are then enough
    #[arg(long)]
    name: Option<String>,
}

impl BudgetArguments {
    /// With the limit's name, which is empty if none was given.
    pub fn into_call(self) -> (CallArguments, String) {
        let Self { domain, mut descriptors, name } = self;
        // The owner of a limit with `by: []` has no entries.
        descriptors.extend(descriptors.is_empty().then(|| DescriptorArg(Vec::new())));
        (CallArguments { domain, descriptors }, name.unwrap_or_default())
    }
}

#[derive(clap::Args)]
pub struct CostFlags {
    /// What each descriptor costs; 0 only reads [default: 1]
    #[arg(long, value_name = "N")]
    cost: Option<u64>,

    /// For limits with a price list; repeatable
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separators_can_be_part_of_a_value() {
        let argument: DescriptorArg = r"a=x\,y=z, b\=c=,d=\\\n".parse().unwrap();
        let pairs: Vec<_> =
            argument.0.iter().map(|entry| (&entry.key[..], &entry.value[..])).collect();
        assert_eq!(pairs, [(&b"a"[..], &b"x,y=z"[..]), (b"b=c", b""), (b"d", br"\\n")]);
        for text in ["", "a", "=b", "a=b,", "a=b,c", r"a=b\"] {
            assert!(text.parse::<DescriptorArg>().is_err(), "{text}");
        }
    }
}
