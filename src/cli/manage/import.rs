//! `penstock override import`

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    api::json,
    cli::{
        admin_client::AdminFlags,
        output::{counted, print},
    },
    proto::v1,
    store::MAX_OVERRIDES,
};

/// Few enough for the largest of them to fit in one message.
const AT_ONCE: usize = 100;

/// Checks every line with the server before it sets any.
pub fn import(admin: &AdminFlags, file: &Path, reason: Option<String>) -> Result<()> {
    let name = file.display();
    let lines = read(file)?;
    let send = |lines: &[(u64, v1::Override)], dry_run| {
        let overrides = lines.iter().map(|(_, own)| own.clone()).collect();
        let message =
            json::encode(&v1::ImportRequest { overrides, dry_run, reason: reason.clone() })?;
        let reply =
            admin.client.call(&admin.admin_addr, "POST", "/v1/overrides/import", message)?;
        anyhow::Ok(json::decode::<v1::ImportResponse>(&reply)?)
    };
    // So that a server which is away, or a token which may only read, is not blamed on a line.
    let mut all = send(&[], true)?;
    for some in lines.chunks(AT_ONCE) {
        if send(some, true).is_err() {
            for line in some.chunks(1) {
                send(line, true).map_err(|error| {
                    let cause = error.to_string();
                    let cause = cause.split_once("overrides[0]: ").map_or(&*cause, |(_, own)| own);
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

/// Each with its line's number.
fn read(file: &Path) -> Result<Vec<(u64, v1::Override)>> {
    let name = file.display();
    let input: Box<dyn Read> = match file == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(file).with_context(|| name.to_string())?),
    };
    let input = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(input);
    let mut overrides = Vec::new();
    for (number, line) in (1..).zip(BufReader::new(input).lines()) {
        let line = line.with_context(|| format!("{name}:{number}"))?;
        if !line.trim().is_empty() {
            let read = json::decode(line.as_bytes());
            overrides.push((
                number,
                read.map_err(|status| anyhow!("{name}:{number}: {}", status.message()))?,
            ));
        }
        ensure!(overrides.len() <= MAX_OVERRIDES, "{name}: there can be {MAX_OVERRIDES} overrides");
    }
    Ok(overrides)
}
