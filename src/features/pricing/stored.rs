//! Keeps a call's prices in its record, so that its settle pays what its check saw.

use super::{
    list::{Amounts, Price, Prices},
    weight::Weight,
};
use crate::proto::v1::{StoredCharge, StoredPrice};

impl StoredCharge {
    pub fn with_prices(self, prices: &Prices, estimates: &Amounts) -> Self {
        let stored = |(name, weights): &Price| {
            let estimate = estimates.get(name.as_bytes()).copied().unwrap_or(0);
            let price = StoredPrice { name: name.to_string(), estimate, ..StoredPrice::default() };
            match weights[0].as_millionths().filter(|_| weights.len() == 1) {
                Some(weight) => StoredPrice { weight, ..price },
                None => StoredPrice {
                    weights: weights.iter().map(Weight::to_string).collect(),
                    ..price
                },
            }
        };
        Self {
            prices: prices.weights.iter().map(stored).collect(),
            tier_amount: prices.tier_amount.to_string(),
            thresholds: prices.thresholds.to_vec(),
            ..self
        }
    }

    /// The cost of the amounts that `actual` gives, and of the estimates of the rest. None if the prices are corrupt.
    pub fn price_of(&self, actual: impl Fn(&str) -> Option<u64>) -> Option<u64> {
        let read = |price: &StoredPrice| {
            let weights = match price.weights.is_empty() {
                true => [Weight::from_millionths(price.weight)].into(),
                false => {
                    price.weights.iter().map(|text| Weight::parse(text)).collect::<Option<_>>()?
                }
            };
            Some((price.name.as_str().into(), weights))
        };
        let prices = Prices {
            weights: self.prices.iter().map(read).collect::<Option<_>>()?,
            tier_amount: self.tier_amount.as_str().into(),
            thresholds: self.thresholds.as_slice().into(),
        };
        let estimate =
            |name: &str| Some(self.prices.iter().find(|price| price.name == name)?.estimate);
        Some(prices.cost_by(|name| actual(name).or_else(|| estimate(name)).unwrap_or(0)))
    }
}
