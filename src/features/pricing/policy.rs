//! A `cost` that is a price list: a weight for each named amount of a call.

use std::{collections::BTreeMap, fmt, sync::Arc};

use bytes::Bytes;

use crate::{
    algorithm::MAX_LIMIT,
    policy::{Field, Problem, Record},
};

/// Weights are in millionths, so that sums are exact.
const SCALE: u64 = 1_000_000;
const PLACES: usize = 6;
const MAX_PRICES: usize = 16;
const MAX_NAME_BYTES: usize = 64;

/// What a call has used, or expects to, by name.
pub type Amounts = BTreeMap<Bytes, u64>;

/// Names and weights, in order of name.
#[derive(Debug, PartialEq)]
pub struct Prices(pub Box<[(Box<str>, u64)]>);

/// Sums the products of weight and amount, and rounds the total up.
pub fn total_price(priced: impl Iterator<Item = (u64, u64)>) -> u64 {
    let products = priced.map(|(weight, amount)| u128::from(weight) * u128::from(amount));
    products.fold(0, u128::saturating_add).div_ceil(SCALE.into()).try_into().unwrap_or(u64::MAX)
}

/// None unless the limit's `cost` is a price list.
pub fn read(limit: &Record) -> Result<Option<Arc<Prices>>, Problem> {
    limit.records("cost").next().map(|list| Prices::read(list).map(Arc::new)).transpose()
}

pub fn in_words(prices: &Prices) -> String {
    format!("each call costs {prices}")
}

impl Prices {
    fn read(list: &Record) -> Result<Self, Problem> {
        if !(1..=MAX_PRICES).contains(&list.fields.len()) {
            return Err(list.origin.problem(format!("a price list has 1 to {MAX_PRICES} amounts")));
        }
        let read = |field: &Field| {
            if !(1..=MAX_NAME_BYTES).contains(&field.key.len()) {
                let cause = format!("an amount's name has 1 to {MAX_NAME_BYTES} bytes");
                return Err(field.origin.problem(cause));
            }
            let rule = format!("must be from 0 to {MAX_LIMIT}, with up to {PLACES} decimal places");
            let weight = read_weight(field.text()).ok_or_else(|| field.invalid(&rule))?;
            Ok(((*field.key).into(), weight))
        };
        let mut prices: Vec<_> = list.fields.iter().map(read).collect::<Result<_, _>>()?;
        prices.sort();
        Ok(Self(prices.into()))
    }

    /// Returns each name and weight with its amount, which is 0 if left out.
    pub fn with<'a>(&'a self, amounts: &'a Amounts) -> impl Iterator<Item = (&'a str, u64, u64)> {
        let amount = |name: &str| amounts.get(name.as_bytes()).copied().unwrap_or(0);
        self.0.iter().map(move |(name, weight)| (&**name, *weight, amount(name)))
    }

    pub fn cost_of(&self, amounts: &Amounts) -> u64 {
        total_price(self.with(amounts).map(|(_, weight, amount)| (weight, amount)))
    }

    /// Returns a quantity of the most expensive amount that costs about `cost`.
    pub fn amounts_costing(&self, cost: u64) -> Amounts {
        let dearest =
            self.0.iter().max_by_key(|(_, weight)| *weight).filter(|(_, weight)| *weight > 0);
        let amount = |(name, weight): &(Box<str>, u64)| {
            (name.to_string().into(), (cost * SCALE / weight).max(1))
        };
        dearest.map(amount).into_iter().collect()
    }

    pub fn are_all_zero(&self) -> bool {
        self.0.iter().all(|(_, weight)| *weight == 0)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }
}

/// Parses a decimal weight into millionths. It avoids floats, which cannot represent 0.15 exactly.
fn read_weight(text: &str) -> Option<u64> {
    let text = text.trim().replace('_', "");
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let fraction = fraction.trim_end_matches('0');
    let digits = format!("{whole}{fraction:0<PLACES$}");
    let is_sound = fraction.len() <= PLACES && text.contains(|c: char| c.is_ascii_digit());
    digits.parse().ok().filter(|&weight| is_sound && weight <= MAX_LIMIT * SCALE)
}

/// Formats the list as in "0.15 x input_tokens + 2.5 x output_tokens".
impl fmt::Display for Prices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(name, weight): &(Box<str>, u64)| {
            let number = format!("{}.{:0PLACES$}", weight / SCALE, weight % SCALE);
            format!("{} x {name}", number.trim_end_matches('0').trim_end_matches('.'))
        };
        f.write_str(&self.0.iter().map(term).collect::<Vec<_>>().join(" + "))
    }
}
