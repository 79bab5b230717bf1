//! Takes the policies out of a Kubernetes manifest's ConfigMaps.

use std::collections::BTreeMap;

use anyhow::Result;
use regex::Regex;
use serde::Deserialize;
use serde_json::Value as Json;

use crate::policy::{Origin, Problem, Source, read_yaml_documents};

/// Finding a policy's line in the manifest scans all the text before it. Once this many bytes have been
/// scanned in all, further policies number their lines from 1 instead.
const MAX_PASSED_BYTES: usize = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object<'a> {
    kind: String,
    /// Each key is borrowed from the manifest's text, so its address gives its position there.
    #[serde(borrow)]
    data: Option<BTreeMap<&'a str, Json>>,
    /// The objects inside a `List`.
    items: Option<Vec<Object<'a>>>,
}

/// Returns the policies in a manifest's ConfigMaps, or the file itself if it is not a manifest.
pub fn policies_in(file: Source) -> Result<Vec<Source>, Problem> {
    let whole_file = Origin { file: file.name.clone(), line: 0 };
    unpack(file).map_err(|error| whole_file.problem(format!("{error:#}")))
}

fn unpack(file: Source) -> Result<Vec<Source>> {
    if !Regex::new(r"(?m)^apiVersion:")?.is_match(&file.text) {
        return Ok(vec![file]);
    }
    let policy_key = Regex::new(r#"(?m)^(\s*\{\s*)?"?(domain|descriptors)"?\s*:"#)?;
    let documents: Vec<Option<Object>> = read_yaml_documents(&file.text)?;
    let objects =
        documents.iter().flatten().flat_map(|object| object.items.iter().flatten().chain([object]));
    let values = objects
        .filter(|object| object.kind == "ConfigMap")
        .flat_map(|map| map.data.iter().flatten());
    let texts = values.filter_map(|(key, value)| Some((*key, value.as_str()?)));
    let policies = texts.filter(|(_, text)| policy_key.is_match(text));
    let mut passed_bytes = 0;
    Ok(policies.map(|(key, text)| in_place(&file, key, text, &mut passed_bytes)).collect())
}

/// Makes a source of one ConfigMap value. A `|` block keeps its lines, so it is padded with blank lines to
/// make errors show the manifest's line numbers. Any other style numbers its lines from 1.
fn in_place(manifest: &Source, key: &str, text: &str, passed_bytes: &mut usize) -> Source {
    let (before, rest) =
        manifest.text.split_at(key.as_ptr().addr() - manifest.text.as_ptr().addr());
    let value = rest[key.len()..].trim_start_matches(['"', '\'', ':', ' ']);
    *passed_bytes += before.len();
    if value.starts_with('|') && *passed_bytes <= MAX_PASSED_BYTES {
        let padding = "\n".repeat(before.matches('\n').count() + 1);
        Source { name: manifest.name.clone(), text: padding + text.trim_start_matches('\u{feff}') }
    } else {
        Source { name: format!("{}[{key}]", manifest.name).into(), text: text.into() }
    }
}
