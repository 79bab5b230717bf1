//! Finds and reads policy files.

use std::{
    fs::{self, File},
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};

use crate::policy::{MAX_FILE_BYTES, PolicySet, Source};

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
        (self.list)()?.iter().map(|file| read(file)).collect()
    }

    pub fn load(&self) -> Result<PolicySet> {
        super::compile(self.read()?)
    }
}

/// The file itself, or a directory's YAML files in name order.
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
            files.push(file);
        }
    }
    ensure!(!files.is_empty(), "{}: no *.yaml or *.yml file in this directory", path.display());
    files.sort();
    Ok(files)
}

fn read(path: &Path) -> Result<Source> {
    let name = path.display().to_string();
    let file = File::open(path).with_context(|| name.clone())?;
    read_source(name, file)
}

pub fn read_source(name: String, file: impl Read) -> Result<Source> {
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).with_context(|| name.clone())?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{name}: a policy file has at most 32 MiB");
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed {
        let line = text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER));
        bail!("{name}:{}: this line is not UTF-8: save the file as UTF-8", line.count() + 1);
    }
    Ok(Source { name: name.into(), text: text.into_owned() })
}
