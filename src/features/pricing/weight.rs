//! The price of one unit of an amount, as an exact decimal.

use std::fmt;

use rust_decimal::Decimal;

use crate::algorithm::MAX_LIMIT;

pub const PLACES: u32 = 12;
const SCALE: u128 = 10_u128.pow(PLACES);
const PER_MILLIONTH: i128 = 1_000_000;

/// In units of 10^-12.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weight(i128);

impl Weight {
    pub const ZERO: Self = Self(0);

    /// None if it has too many decimal places, or is larger than any limit.
    pub fn new(number: Decimal) -> Option<Self> {
        let number = number.normalize();
        let factor = 10_i128.pow(PLACES.checked_sub(number.scale())?);
        (number.abs() <= MAX_LIMIT.into()).then(|| Self(number.mantissa() * factor))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let is_scientific = text.contains(['e', 'E']);
        let parse = if is_scientific { Decimal::from_scientific } else { Decimal::from_str_exact };
        Self::new(parse(text).ok()?)
    }

    pub fn from_millionths(millionths: u64) -> Self {
        Self(i128::from(millionths) * PER_MILLIONTH)
    }

    pub fn as_millionths(self) -> Option<u64> {
        (self.0 / PER_MILLIONTH).try_into().ok().filter(|_| self.0 % PER_MILLIONTH == 0)
    }

    /// The largest amount that costs no more than `cost`. None unless the weight is above 0.
    pub fn amount_costing(self, cost: u64) -> Option<u64> {
        let amount = (u128::from(cost) * SCALE).checked_div(self.0.try_into().ok()?)?;
        Some(amount.try_into().unwrap_or(u64::MAX))
    }
}

/// Sums the products of weight and amount, and rounds the total up. It is never below 0.
pub fn total(priced: impl Iterator<Item = (Weight, u64)>) -> u64 {
    let (mut charges, mut discounts) = (0_u128, 0_u128);
    for (Weight(weight), amount) in priced {
        let sum = if weight < 0 { &mut discounts } else { &mut charges };
        *sum = sum.saturating_add(weight.unsigned_abs().saturating_mul(amount.into()));
    }
    // Charges that are too large to count must not be cancelled by such discounts.
    let net = if charges == u128::MAX { charges } else { charges.saturating_sub(discounts) };
    net.div_ceil(SCALE).try_into().unwrap_or(u64::MAX)
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Decimal::from_i128_with_scale(self.0, PLACES).normalize().fmt(f)
    }
}
