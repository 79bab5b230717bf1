//! A price list: a weight for each named amount of a call, perhaps in several tiers.

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;

use super::weight::{self, Weight};

/// What a call has used, or expects to, by name.
pub type Amounts = BTreeMap<Bytes, u64>;

/// One tier's weights, by the names of their amounts.
pub type Weights = BTreeMap<Box<str>, Weight>;

/// An amount's name, and its weight in the base tier and then above each threshold.
pub type Price = (Box<str>, Box<[Weight]>);

#[derive(Debug, PartialEq)]
pub struct Prices {
    /// In order of name.
    pub weights: Box<[Price]>,
    /// The amount that picks the tier. Empty if there are no thresholds.
    pub tier_amount: Box<str>,
    /// In ascending order. A call is priced wholly in the last tier whose threshold it is above.
    pub thresholds: Box<[u64]>,
}

impl Prices {
    pub fn flat(weights: &Weights) -> Self {
        Self::tiered(weights, "", &BTreeMap::new())
    }

    /// An amount that a tier leaves out costs nothing in it.
    pub fn tiered(base: &Weights, tier_amount: &str, above: &BTreeMap<u64, Weights>) -> Self {
        let tiers = || [base].into_iter().chain(above.values());
        let priced = tiers().flat_map(|tier| tier.keys().map(|name| &**name));
        let mut names: Vec<_> = priced.chain((!above.is_empty()).then_some(tier_amount)).collect();
        names.sort_unstable();
        names.dedup();
        let in_each_tier = |name: &str| {
            (name.into(), tiers().map(|tier| tier.get(name).copied().unwrap_or_default()).collect())
        };
        Self {
            weights: names.into_iter().map(in_each_tier).collect(),
            tier_amount: tier_amount.into(),
            thresholds: above.keys().copied().collect(),
        }
    }

    pub fn cost_by(&self, amount_of: impl Fn(&str) -> u64) -> u64 {
        let tier = self.thresholds.partition_point(|&least| amount_of(&self.tier_amount) > least);
        weight::total(self.in_tier(tier).map(|(name, weight)| (weight, amount_of(name))))
    }

    /// An amount that is left out is 0.
    pub fn cost_of(&self, amounts: &Amounts) -> u64 {
        self.cost_by(|name| amounts.get(name.as_bytes()).copied().unwrap_or(0))
    }

    fn in_tier(&self, tier: usize) -> impl Iterator<Item = (&str, Weight)> {
        let all = self.weights.iter();
        all.map(move |(name, weights)| (&**name, weights.get(tier).copied().unwrap_or_default()))
    }

    /// Returns a quantity of the most expensive amount that costs about `cost`.
    pub fn amounts_costing(&self, cost: u64) -> Amounts {
        let dearest = self.in_tier(0).max_by_key(|(_, weight)| *weight);
        let amount = |(name, weight): (&str, Weight)| {
            Some((name.to_owned().into(), weight.amount_costing(cost)?.max(1)))
        };
        dearest.and_then(amount).into_iter().collect()
    }

    pub fn are_all_zero(&self) -> bool {
        self.weights.iter().flat_map(|(_, weights)| weights).all(|weight| *weight == Weight::ZERO)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.weights.iter().map(|(name, _)| &**name)
    }
}

/// Formats the list as in "3 x input + 15 x output, or above 200000 input, 6 x input + 22.5 x output".
impl fmt::Display for Prices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sum = |tier| {
            let priced = self.in_tier(tier).filter(|(_, weight)| *weight != Weight::ZERO);
            let terms: Vec<_> = priced.map(|(name, weight)| format!("{weight} x {name}")).collect();
            if terms.is_empty() { "nothing".to_owned() } else { terms.join(" + ") }
        };
        f.write_str(&sum(0))?;
        for (tier, least) in (1..).zip(&self.thresholds) {
            write!(f, ", or above {least} {}, {}", self.tier_amount, sum(tier))?;
        }
        Ok(())
    }
}
