//! Reads a limit's `notify`.

use rust_decimal::{Decimal, prelude::ToPrimitive};

use super::algorithm::{Share, Shares};
use crate::policy::{Problem, Record, SchemaField, Shape};

pub const KEYS: &[SchemaField] = &[("notify", Shape::Texts)];

const MAX_SHARES: usize = 10;
/// A settle can take a window past its limit, and so can credit.
const HIGHEST: Share = Share(100_000);

/// Returns None if the limit has no shares.
pub fn read(record: &Record) -> Result<Option<Shares>, Problem> {
    let Some(field) = record.get("notify") else { return Ok(None) };
    let read = |text: &str| {
        read_share(text).ok_or_else(|| {
            field.origin.problem(format!(
                "`notify` takes shares as in [80%, 100%], each from 0.01% to {HIGHEST} with at most two \
                 decimal places, not {text:?}"
            ))
        })
    };
    let mut shares = field.texts().map(read).collect::<Result<Vec<_>, _>>()?;
    shares.sort_unstable();
    if let Some(pair) = shares.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(field.origin.problem(format!("`notify` has {} twice", pair[0])));
    }
    if shares.len() > MAX_SHARES {
        return Err(field.origin.problem(format!("`notify` has at most {MAX_SHARES} shares")));
    }
    Ok((!shares.is_empty()).then(|| shares.into()))
}

/// The sign is required, since a bare number might be a fraction, a percentage or an amount.
fn read_share(text: &str) -> Option<Share> {
    let percent = Decimal::from_str_exact(text.trim().strip_suffix('%')?.trim()).ok()?;
    let hundredths = percent.checked_mul(Decimal::ONE_HUNDRED).filter(Decimal::is_integer)?;
    Some(Share(hundredths.to_u32()?)).filter(|share| (Share(1)..=HIGHEST).contains(share))
}

pub fn in_words(shares: &Shares) -> String {
    let shares: Vec<_> = shares.iter().map(Share::to_string).collect();
    format!("notifies at {}", shares.join(" and "))
}
