//! Reads `--callers-file`, and finds the items that are for a caller.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use super::{Domains, Grant, Right, Rights};
use crate::{
    files::{self, SizeLimit},
    policy::{read_plain_yaml, suggest},
    telemetry::shown,
    tls::{PeerNames, read_secret},
};

const FILE: SizeLimit = SizeLimit { what: "a callers file", bytes: 1 << 20 };

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Item {
    san: Option<String>,
    token_file: Option<PathBuf>,
    anyone: Option<bool>,
    domains: Vec<String>,
    may: Vec<String>,
}

#[derive(Default)]
pub struct Callers {
    for_anyone: Vec<Arc<Grant>>,
    by_name: Vec<(String, Arc<Grant>)>,
    /// By the token's hash, so that a lookup's timing says nothing of the tokens. Each has the name of its file.
    by_token: HashMap<blake3::Hash, (String, Vec<Arc<Grant>>)>,
}

impl Callers {
    /// `sees_certificates` says whether clients' certificates are checked, without which no `san` could match.
    pub fn read(file: &Path, sees_certificates: bool) -> Result<Self> {
        let mut callers = Self::default();
        for (number, item) in (1..).zip(read_items(file)?) {
            callers
                .add(item, sees_certificates)
                .with_context(|| format!("{}: item {number}", file.display()))?;
        }
        Ok(callers)
    }

    /// The callers file and the token files that it names.
    pub fn files(file: &Path) -> Vec<PathBuf> {
        let token_files = read_items(file).into_iter().flatten().filter_map(|item| item.token_file);
        token_files.chain([file.to_owned()]).collect()
    }

    fn add(&mut self, item: Item, sees_certificates: bool) -> Result<()> {
        let domains = Domains::of(item.domains)
            .context("`domains` must list names or \"*\", with no comma or quote in any")?;
        let may = item.may.iter().map(|word| read_right(word)).collect::<Result<Vec<_>>>()?;
        ensure!(!may.is_empty(), "`may` is empty");
        let grant = Arc::new(Grant { domains, may });
        match (item.san, item.token_file, item.anyone) {
            (Some(san), None, None) => {
                ensure!(sees_certificates, "`san` needs --tls-client-ca-file");
                ensure!(!san.trim().is_empty(), "`san` is empty");
                self.by_name.push((san.trim().to_owned(), grant));
            }
            (None, Some(file), None) => {
                let name = file.display().to_string();
                ensure!(file.is_file() || !file.exists(), "{name}: not a regular file");
                for token in read_tokens(&file)? {
                    let known = self.by_token.entry(blake3::hash(token.as_bytes()));
                    known.or_insert_with(|| (name.clone(), Vec::new())).1.push(grant.clone());
                }
            }
            (None, None, Some(true)) => self.for_anyone.push(grant),
            _ => bail!("give exactly one of `san`, `token_file` and `anyone: true`"),
        }
        Ok(())
    }

    pub fn has_tokens(&self) -> bool {
        !self.by_token.is_empty()
    }

    /// A caller has the rights of every item that is for it.
    pub fn rights_of(&self, names: &PeerNames, token: Option<&[u8]>) -> Rights {
        let known = token.map(|token| self.by_token.get(&blake3::hash(token)));
        let of_names = self
            .by_name
            .iter()
            .filter(|(pattern, _)| names.matches(pattern))
            .map(|(_, grant)| grant);
        let of_token = known.flatten().into_iter().flat_map(|(_, grants)| grants);
        let grants = of_names.chain(of_token).chain(&self.for_anyone).cloned().collect();
        let with_token = known.map(|known| match known {
            Some((file, _)) => format!("the token in {file}"),
            None => "an unknown token".to_owned(),
        });
        let with_name = names
            .first()
            .map(|name| format!("the certificate of {}", shown(name.as_bytes(), false)));
        let credentials: Vec<_> = with_name.into_iter().chain(with_token).collect();
        let caller = match credentials.is_empty() {
            true => "no certificate or token".to_owned(),
            false => credentials.join(" and "),
        };
        Rights { caller, grants }
    }
}

/// Reads a token from each line. A word that starts with `#` begins a comment.
pub fn read_tokens(file: &Path) -> Result<Vec<String>> {
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(read_secret(file)?.lines()) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        tokens.extend(words.next().map(str::to_owned));
        ensure!(
            words.next().is_none(),
            "{}:{number}: a line holds one token, with no spaces",
            file.display()
        );
    }
    Ok(tokens)
}

/// A token file's path is taken from the callers file's directory.
fn read_items(file: &Path) -> Result<Vec<Item>> {
    ensure!(file.is_file() || !file.exists(), "{}: not a regular file", file.display());
    let items: Option<Vec<Item>> = read_plain_yaml(&files::read_text(file, FILE)?)
        .with_context(|| file.display().to_string())?;
    let mut items = items.with_context(|| {
        format!("{}: the file is empty: write [] to refuse every caller", file.display())
    })?;
    for token_file in items.iter_mut().filter_map(|item| item.token_file.as_mut()) {
        *token_file = file.parent().unwrap_or(file).join(&token_file);
    }
    Ok(items)
}

fn read_right(word: &str) -> Result<Right> {
    let right = Right::ALL.into_iter().find(|right| right.name().eq_ignore_ascii_case(word.trim()));
    right.ok_or_else(|| {
        anyhow!(
            "there is no right {word:?}: {}",
            suggest(word, Right::ALL.map(Right::name).into_iter())
        )
    })
}
