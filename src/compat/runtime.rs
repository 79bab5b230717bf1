//! The Go service's policy files: which it reads, and how much of each.

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Context, Result, bail};
use walkdir::{DirEntry, WalkDir};

use super::Environment;
use crate::{
    policy::{Dialect, PolicySet, Source},
    server::PolicyFiles,
};

pub struct RuntimeDirectory {
    /// `RUNTIME_ROOT/RUNTIME_SUBDIRECTORY`
    parent: PathBuf,
    app_directory: String,
    watches_root: bool,
    ignores_dotfiles: bool,
}

impl RuntimeDirectory {
    /// `RUNTIME_WATCH_ROOT` affects only which files are read. Penstock's watcher handles both reload styles.
    pub fn new(env: &Environment) -> Result<Self> {
        let below = |name, default| env.text(name, default).trim_start_matches('/').to_owned();
        let root = PathBuf::from(env.text("RUNTIME_ROOT", "/srv/runtime_data/current"));
        Ok(Self {
            parent: root.join(below("RUNTIME_SUBDIRECTORY", "")),
            app_directory: below("RUNTIME_APPDIRECTORY", "config"),
            watches_root: env.flag_or("RUNTIME_WATCH_ROOT", true)?,
            ignores_dotfiles: env.flag("RUNTIME_IGNOREDOTFILES")?,
        })
    }

    pub fn list(&self) -> Result<Vec<PathBuf>> {
        self.walk()
            .context("the directory of RUNTIME_ROOT, RUNTIME_SUBDIRECTORY and RUNTIME_APPDIRECTORY")
    }

    /// Lists files of any name, at any depth. A file that a ConfigMap shows under two names counts once.
    fn walk(&self) -> Result<Vec<PathBuf>> {
        let is_wanted = |entry: &DirEntry| {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
            entry.depth() == 0 || !(self.ignores_dotfiles && is_hidden)
        };
        let mut seen = HashSet::new();
        let mut files = Vec::new();
        for start in self.starts()? {
            let walk = WalkDir::new(start).follow_links(true).sort_by_file_name();
            for entry in walk.into_iter().filter_entry(is_wanted) {
                let entry = entry?;
                if entry.file_type().is_file() && seen.insert(entry.path().canonicalize()?) {
                    files.push(entry.into_path());
                    PolicyFiles::check_count(files.len())?;
                }
            }
        }
        Ok(files)
    }

    /// Returns the paths to walk. When it watches the root, the Go service turns a path's slashes into dots
    /// and loads whatever starts with `config.`, so it reads `config.yaml` as well as `config/limits.yaml`.
    fn starts(&self) -> Result<Vec<PathBuf>> {
        let mut starts = Vec::new();
        if self.watches_root && !self.app_directory.is_empty() {
            let prefix = format!("{}.", self.app_directory);
            for entry in WalkDir::new(&self.parent).min_depth(1).max_depth(1).sort_by_file_name() {
                let entry = entry?;
                if entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()) {
                    starts.push(entry.into_path());
                }
            }
        }
        let directory = self.parent.join(&self.app_directory);
        if starts.is_empty() || directory.exists() {
            starts.insert(0, directory);
        }
        Ok(starts)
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
