//! The Go service's policy files: which it reads, and how much of each.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Context, Result, bail};
use walkdir::{DirEntry, WalkDir};

use super::Environment;
use crate::policy::{Dialect, PolicySet, Source};

pub struct RuntimeDirectory {
    path: PathBuf,
    ignores_dotfiles: bool,
}

impl RuntimeDirectory {
    /// Both of the Go service's reload styles read this directory, and the watch notices either.
    pub fn new(env: &Environment) -> Result<Self> {
        env.flag("RUNTIME_WATCH_ROOT")?;
        let below =
            [env.text("RUNTIME_SUBDIRECTORY", ""), env.text("RUNTIME_APPDIRECTORY", "config")];
        let root = PathBuf::from(env.text("RUNTIME_ROOT", "/srv/runtime_data/current"));
        let path = below.iter().fold(root, |path, name| path.join(name.trim_start_matches('/')));
        Ok(Self { path, ignores_dotfiles: env.flag("RUNTIME_IGNOREDOTFILES")? })
    }

    /// Files of any name, at any depth. One that a ConfigMap shows under two names counts once.
    pub fn list(&self) -> Result<Vec<PathBuf>> {
        let is_hidden = |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
        let walk = WalkDir::new(&self.path).min_depth(1).follow_links(true).sort_by_file_name();
        let mut seen = HashSet::new();
        let mut files = Vec::new();
        for entry in
            walk.into_iter().filter_entry(|entry| !(self.ignores_dotfiles && is_hidden(entry)))
        {
            let entry = entry.context(
                "the directory of RUNTIME_ROOT, RUNTIME_SUBDIRECTORY and RUNTIME_APPDIRECTORY",
            )?;
            if entry.file_type().is_file() && seen.insert(entry.path().canonicalize()?) {
                files.push(entry.into_path());
            }
        }
        Ok(files)
    }
}

pub fn compile(sources: Vec<Source>) -> Result<PolicySet> {
    let policy = compile_merging(sources)?;
    for domain in policy.domains() {
        if let [first, again, ..] = &domain.origins[..] {
            bail!(
                "{again}: the domain {:?} is also at {first}: MERGE_DOMAIN_CONFIG allows that",
                domain.name
            );
        }
    }
    Ok(policy)
}

pub fn compile_merging(mut sources: Vec<Source>) -> Result<PolicySet> {
    for source in &mut sources {
        if let Some(end) = end_of_first_document(&source.text) {
            if source.text[end..].lines().skip(1).any(has_content) {
                tracing::warn!(
                    file = &*source.name,
                    "only the first YAML document of a file is read"
                );
            }
            source.text.truncate(end);
        }
    }
    Ok(PolicySet::compile_with(&sources, Dialect::GoService)?)
}

fn has_content(line: &str) -> bool {
    !line.trim().is_empty() && !line.trim_start().starts_with(['#', '%'])
}

fn end_of_first_document(text: &str) -> Option<usize> {
    let mut offset = 0;
    let mut begun = false;
    for line in text.split_inclusive('\n') {
        if begun
            && line.starts_with("---")
            && line[3..].chars().next().is_none_or(char::is_whitespace)
        {
            return Some(offset);
        }
        offset += line.len();
        begun |= has_content(line);
    }
    None
}
