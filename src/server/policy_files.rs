//! Finds and reads policy files.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};

use crate::{
    files::{self, SizeLimit},
    policy::{MAX_FILE_BYTES, PolicySet, Source},
};

const ONE_FILE: SizeLimit = SizeLimit { what: "a policy file", bytes: MAX_FILE_BYTES };
const ALL_FILES: SizeLimit =
    SizeLimit { what: "a directory of YAML files", bytes: 2 * MAX_FILE_BYTES };
const MAX_FILES: usize = 100_000;

#[derive(Clone)]
pub struct PolicyFiles {
    pub list: Arc<dyn Fn() -> Result<Vec<PathBuf>> + Send + Sync>,
}

impl PolicyFiles {
    /// A policy file, or a directory of them.
    pub fn at(path: PathBuf) -> Self {
        Self { list: Arc::new(move || list(&path)) }
    }

    pub fn read(&self) -> Result<Vec<Source>> {
        let (mut sources, mut bytes) = (Vec::new(), 0);
        for path in (self.list)()? {
            let source = read_source(path.display().to_string(), files::open(&path)?)?;
            bytes += source.text.len() as u64;
            ensure!(bytes <= ALL_FILES.bytes, "{}: {ALL_FILES} in all", source.name);
            sources.push(source);
        }
        Source::check_together(&sources)?;
        Ok(sources)
    }

    /// Fails if there are too many files. A `list` function calls this as it goes, so that it stops early.
    pub fn check_count(files: usize) -> Result<()> {
        ensure!(files <= MAX_FILES, "a directory has at most {MAX_FILES} YAML files");
        Ok(())
    }

    pub fn load(&self) -> Result<PolicySet> {
        super::compile(self.read()?)
    }
}

/// Returns the file itself, or a directory's YAML files in name order.
fn list(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).with_context(|| path.display().to_string())? {
        let file = entry?.path();
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_yaml = name.ends_with(".yaml") || name.ends_with(".yml");
        if is_yaml && !name.starts_with('.') && !file.is_dir() {
            // Opening a pipe would wait for a writer, and no later change would be loaded.
            ensure!(file.is_file() || !file.exists(), "{}: not a regular file", file.display());
            files.push(file);
            PolicyFiles::check_count(files.len()).with_context(|| path.display().to_string())?;
        }
    }
    ensure!(!files.is_empty(), "{}: no *.yaml or *.yml file in this directory", path.display());
    files.sort();
    Ok(files)
}

pub fn read_source(name: String, file: impl Read) -> Result<Source> {
    let text = files::read_text_from(&name, file, ONE_FILE)?;
    Ok(Source { name: name.into(), text })
}
