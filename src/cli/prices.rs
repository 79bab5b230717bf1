//! `penstock prices import`, which prints a price table made from a LiteLLM price file.

mod litellm;

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value as Json, json};

use super::output::{counted, escape_controls, print};
use crate::{
    files::{self, SizeLimit},
    policy::MAX_FILE_BYTES,
};

const FILE: SizeLimit = SizeLimit { what: "a price file", bytes: MAX_FILE_BYTES };
/// How many names a warning lists.
const EXAMPLES: usize = 5;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a price table, in millionths of a dollar, from LiteLLM's model_prices_and_context_window.json
    Import {
        /// The price file, or - for standard input
        file: PathBuf,

        /// Print a whole policy file for this domain, and not only its `prices`
        #[arg(long)]
        domain: Option<String>,

        /// The table's name
        #[arg(long, default_value = "models")]
        name: String,

        /// The key of the entry that names the model
        #[arg(long, default_value = "model")]
        key: String,
    },
}

pub fn run(Command::Import { file, domain, name, key }: Command) -> Result<()> {
    let mut text = domain.map(|domain| format!("domain: {}\n", json!(domain))).unwrap_or_default();
    text += "# In millionths of a dollar, so a weight is also the price in dollars of a million tokens.\n";
    text += &format!("prices:\n  {}:\n    key: {}\n    rows:\n", json!(name), json!(key));
    let (mut imported, mut warnings) = (0, BTreeMap::<String, Vec<String>>::new());
    for (model, fields) in read_models(&file)? {
        let mut warn = |what: String| warnings.entry(what).or_default().push(model.clone());
        match litellm::convert(&model, &fields) {
            Err(cause) => warn(format!("left out, because {cause}")),
            Ok(converted) => {
                imported += 1;
                text.extend(converted.tiers.iter().map(|tier| row(&model, tier)));
                converted
                    .ignored
                    .into_iter()
                    .for_each(|field| warn(format!("`{field}` is not charged")));
            }
        }
    }
    for (what, models) in warnings {
        let (count, examples) =
            (counted(models.len() as u64, "model"), &models[..models.len().min(EXAMPLES)]);
        eprintln!(
            "{}",
            escape_controls(&format!("warning: {what}: {count}, such as {}", examples.join(", ")))
        );
    }
    ensure!(imported > 0, "{}: no model here has a price for its tokens", file.display());
    print(text)
}

fn read_models(file: &Path) -> Result<BTreeMap<String, Json>> {
    let text = match file == "-" {
        true => files::read_text_from("stdin", io::stdin(), FILE)?,
        false => files::read_text(file, FILE)?,
    };
    let mut models: BTreeMap<String, Json> = serde_json::from_str(&text).with_context(|| {
        format!("{}: expected a JSON object with a key for each model", file.display())
    })?;
    // LiteLLM's file describes its own format under this name.
    models.remove("sample_spec");
    Ok(models)
}

fn row(model: &str, tier: &litellm::Tier) -> String {
    let above = tier.above.map(|least| format!("above: {{ input_tokens: {least} }}, "));
    let weights: Vec<_> =
        tier.weights.iter().map(|(name, weight)| format!("{name}: {weight}")).collect();
    let (model, above, weights) = (json!(model), above.unwrap_or_default(), weights.join(", "));
    let from = tier.from.map(|from| format!("from: \"{from}\", ")).unwrap_or_default();
    format!("      - {{ value: {model}, {from}{above}cost: {{ {weights} }} }}\n")
}
