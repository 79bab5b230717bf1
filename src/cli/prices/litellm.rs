//! Turns one model's entry in a LiteLLM price file into weights.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use rust_decimal::Decimal;
use serde_json::{Map, Value as Json};

use crate::features::pricing::{MAX_THRESHOLDS, PLACES, Weight};

const INPUT: &str = "input_cost_per_token";
const OUTPUT: &str = "output_cost_per_token";
const SCHEDULE: &str = "scheduled_pricing";
/// A field with one of these in its name bears on what a call costs.
const PRICE_WORDS: [&str; 3] = ["cost", "pricing", "multiplier"];
const MILLIONTHS: u32 = 1_000_000;

/// Each amount and the field with its price in dollars. Some are counted within another amount too, so their
/// weight is the difference from the price in the last column.
const AMOUNTS: [(&str, &str, Option<&str>); 7] = [
    ("input_tokens", INPUT, None),
    ("cached_tokens", "cache_read_input_token_cost", Some(INPUT)),
    ("cache_write_tokens", "cache_creation_input_token_cost", Some(INPUT)),
    ("input_audio_tokens", "input_cost_per_audio_token", Some(INPUT)),
    ("output_tokens", OUTPUT, None),
    ("reasoning_tokens", "output_cost_per_reasoning_token", Some(OUTPUT)),
    ("output_audio_tokens", "output_cost_per_audio_token", Some(OUTPUT)),
];

#[derive(Default)]
pub struct Converted {
    pub tiers: Vec<Tier>,
    /// The fields with a price that no weight stands for.
    pub ignored: BTreeSet<String>,
}

pub struct Tier {
    pub from: Option<Timestamp>,
    /// The input tokens above which it applies.
    pub above: Option<u64>,
    pub weights: Vec<(&'static str, Weight)>,
}

/// Prices in dollars, by their field and threshold.
type Dollars<'m> = BTreeMap<(&'m str, Option<u64>), Decimal>;

/// Fails with the reason why the model cannot be priced. Leaving it out denies its calls, which is safer than a guess.
pub fn convert(model: &str, fields: &Json) -> Result<Converted, &'static str> {
    let mut fields = fields.as_object().ok_or("the entry is not an object")?.clone();
    if model.is_empty() || model.contains('*') {
        return Err("the name is a pattern");
    }
    let schedule = fields.remove(SCHEDULE).filter(|schedule| !schedule.is_null());
    let changes = schedule.map_or(Some(BTreeMap::new()), read_schedule);
    let mut converted = Converted::default();
    converted.add(&fields, None)?;
    for (from, changed) in changes.ok_or("`scheduled_pricing` cannot be read")? {
        fields.extend(changed);
        converted.add(&fields, Some(from))?;
    }
    Ok(converted)
}

/// Returns the fields that change at each time.
fn read_schedule(schedule: Json) -> Option<BTreeMap<Timestamp, Map<String, Json>>> {
    let read = |change: &Json| {
        Some((change["effective_at"].as_str()?.parse().ok()?, change.as_object()?.clone()))
    };
    schedule.as_array()?.iter().map(read).collect()
}

impl Converted {
    fn add(
        &mut self,
        fields: &Map<String, Json>,
        from: Option<Timestamp>,
    ) -> Result<(), &'static str> {
        if fields.contains_key("tiered_pricing") {
            return Err("`tiered_pricing` does not say how a call spans its ranges");
        }
        let (mut dollars, mut ignored) = (Dollars::new(), Vec::new());
        let is_price = |field: &str| PRICE_WORDS.iter().any(|word| field.contains(word));
        for (field, value) in
            fields.iter().filter(|(field, value)| is_price(field) && !value.is_null())
        {
            let (plain, above) = split_threshold(field);
            if AMOUNTS.iter().any(|(_, known, _)| *known == plain) {
                dollars.insert(
                    (plain, above),
                    read_price(value).ok_or("a price is not a number of 0 or more")?,
                );
            } else if value.as_f64() != Some(0.0) {
                ignored.push(field.clone());
            }
        }
        let has_base = [INPUT, OUTPUT].iter().any(|field| dollars.contains_key(&(*field, None)));
        let is_ignored = |word: &str| ignored.iter().any(|field| field.contains(word));
        if !has_base || (dollars.values().all(Decimal::is_zero) && is_ignored("cost")) {
            return Err("it is not priced by the token");
        }
        if dollars.get(&(OUTPUT, None)).is_none_or(Decimal::is_zero) && is_ignored("output_cost") {
            return Err("its output is not priced as text tokens");
        }
        let thresholds: BTreeSet<_> = dollars.keys().map(|(_, above)| *above).collect();
        if thresholds.len() > MAX_THRESHOLDS + 1 {
            return Err("it has too many tiers");
        }
        for above in thresholds {
            let weights = weights(&dollars, above).ok_or("a price is too large")?;
            self.tiers.push(Tier { from, above, weights });
        }
        self.ignored.extend(ignored);
        Ok(())
    }
}

/// Splits `input_cost_per_token_above_200k_tokens` into the plain field and 200,000.
fn split_threshold(field: &str) -> (&str, Option<u64>) {
    let split = field.strip_suffix("k_tokens").and_then(|rest| rest.rsplit_once("_above_"));
    let parsed = split.and_then(|(plain, thousands)| Some((plain, thousands.parse::<u32>().ok()?)));
    parsed.map_or((field, None), |(plain, thousands)| (plain, Some(u64::from(thousands) * 1000)))
}

/// Goes through the float's shortest text, so that 0.06 stays 0.06.
fn read_price(value: &Json) -> Option<Decimal> {
    value.as_f64().filter(|price| *price >= 0.0)?.to_string().parse().ok()
}

/// A price that a tier does not give is that of the nearest tier below.
fn weights(dollars: &Dollars, above: Option<u64>) -> Option<Vec<(&'static str, Weight)>> {
    let price = |field: &'static str| {
        dollars.range((field, None)..=(field, above)).next_back().map(|(_, price)| *price)
    };
    let mut weights = Vec::new();
    for (amount, field, counted_within) in AMOUNTS {
        let usual = counted_within.and_then(price).unwrap_or_default();
        let difference = price(field).map_or(Decimal::ZERO, |own| own - usual);
        weights.push((
            amount,
            Weight::new(difference.checked_mul(MILLIONTHS.into())?.round_dp(PLACES))?,
        ));
    }
    Some(weights)
}
