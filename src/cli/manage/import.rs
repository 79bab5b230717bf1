//! `penstock override import`, which sets the overrides in a file of JSON Lines.

use std::{
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::value::RawValue;

use crate::{
    api::json,
    cli::{
        admin_client::AdminFlags,
        output::{counted, print},
    },
    features::overrides::MAX_OVERRIDES,
    files::{self, SizeLimit},
    proto::v1,
};

/// More than the longest line of an export, whose 4 KiB of entries can take six times that as JSON.
const LINE: SizeLimit = SizeLimit { what: "a line", bytes: 32 << 10 };
/// A KiB for each override that a store can hold.
const FILE: SizeLimit = SizeLimit { what: "an import", bytes: 256 << 20 };
/// The overrides sent in one request: few enough that the longest lines fit in one message.
const AT_ONCE: usize = 100;

/// A line's number and its override, kept as text because that takes least memory.
type Line = (u64, Box<RawValue>);

/// The JSON form of a `v1::ImportRequest`.
#[derive(serde::Serialize)]
struct Request<'a> {
    overrides: Vec<&'a RawValue>,
    dry_run: bool,
    reason: Option<&'a str>,
}

/// Checks every line with the server before it sets any.
pub fn import(admin: &AdminFlags, file: &Path, reason: Option<String>) -> Result<()> {
    let name = file.display();
    let lines = read(file)?;
    let send = |lines: &[Line], dry_run| {
        let overrides = lines.iter().map(|(_, json)| &**json).collect();
        let message =
            serde_json::to_vec(&Request { overrides, dry_run, reason: reason.as_deref() })?;
        let reply =
            admin.client.call(&admin.admin_addr, "POST", "/v1/overrides/import", message)?;
        anyhow::Ok(json::decode::<v1::ImportResponse>(&reply)?)
    };
    // Send an empty request first, so that a server or token problem is not blamed on a line.
    let mut all = send(&[], true)?;
    for some in lines.chunks(AT_ONCE) {
        if send(some, true).is_err() {
            for line in some.chunks(1) {
                send(line, true).map_err(|error| {
                    let cause = error.to_string();
                    let cause =
                        cause.split_once("overrides[0]: ").map_or(&*cause, |(_, rest)| rest);
                    anyhow!("{name}:{}: {cause}. Nothing was imported", line[0].0)
                })?;
            }
        }
    }
    for some in lines.chunks(AT_ONCE) {
        let done = send(some, false).with_context(|| {
            format!("{name}: stopped after line {}; it is safe to import again", some[0].0 - 1)
        })?;
        (all.imported, all.expired) = (all.imported + done.imported, all.expired + done.expired);
    }
    match admin.client.json {
        true => print(json::encode(&all)?),
        false => print(format!(
            "imported {}; {} had expired\n",
            counted(all.imported.into(), "override"),
            all.expired
        )),
    }
}

fn read(file: &Path) -> Result<Vec<Line>> {
    let name = file.display();
    let input: Box<dyn Read> = match file == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(files::open(file)?),
    };
    let mut input = input.take(FILE.bytes + 1);
    let mut lines = Vec::new();
    let mut bad_line = None;
    let outcome = files::for_each_line(files::decoded(&mut input), LINE, |number, text| {
        ensure!(lines.len() < MAX_OVERRIDES, "an import has at most {MAX_OVERRIDES} overrides");
        // Files that were joined with `cat` have a BOM each.
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        if !text.is_empty() {
            json::decode::<v1::Override>(text).map_err(|status| {
                bad_line = Some(number);
                anyhow!("{}", status.message())
            })?;
            lines.push((number, serde_json::from_slice(text)?));
        }
        Ok(())
    });
    // Check the size first, since hitting that limit may have cut the last line short and made it invalid.
    ensure!(input.limit() > 0, "{name}: {FILE}");
    outcome.with_context(|| match bad_line {
        Some(number) => format!("{name}:{number}"),
        None => name.to_string(),
    })?;
    Ok(lines)
}
