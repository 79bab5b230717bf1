//! Finds and reads policy files.

use std::{
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use anyhow::{Context, Result, ensure};
use regex::Regex;
use walkdir::WalkDir;

use crate::{
    files::{self, SizeLimit},
    policy::{
        MAX_FILE_BYTES, Origin, PolicySet, Problem, Problems, Source,
        reloading::{Directory, File, LastGood, Loaded},
    },
};

const ONE_FILE: SizeLimit = SizeLimit { what: "a policy file", bytes: MAX_FILE_BYTES };
const ALL_FILES: SizeLimit =
    SizeLimit { what: "a directory of YAML files", bytes: 2 * MAX_FILE_BYTES };
const MAX_FILES: usize = 100_000;
/// Without `--recursive`, this many entries of subdirectories are searched for policy files to warn of.
const MAX_ENTRIES_SEARCHED: usize = 1_000;

/// Captures each line that starts a file of tests or a policy.
static FIRST_KEYS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?m)^(?:\{\s*)?["']?(tests|domain)["']?\s*:"#).expect("the pattern is a constant")
});

#[derive(Clone)]
pub struct PolicyFiles {
    pub list: Arc<dyn Fn() -> Result<Vec<PathBuf>> + Send + Sync>,
    /// The file or directory that the user named, if `list` is that one's.
    path: Option<PathBuf>,
    is_recursive: bool,
}

impl PolicyFiles {
    /// A policy file, or a directory of them.
    pub fn at(path: PathBuf, is_recursive: bool) -> Self {
        Self {
            path: Some(path.clone()),
            is_recursive,
            list: Arc::new(move || list(&path, is_recursive)),
        }
    }

    pub fn listed_by(list: impl Fn() -> Result<Vec<PathBuf>> + Send + Sync + 'static) -> Self {
        Self { list: Arc::new(list), path: None, is_recursive: false }
    }

    /// Fails if any file cannot be read.
    pub fn read(&self) -> Result<Vec<Source>> {
        let sources = self.read_each()?.into_iter().collect::<Result<Vec<_>, _>>()?;
        Source::check_together(&sources)?;
        Ok(sources)
    }

    /// Fails only if there are no files, or too many.
    pub fn read_each(&self) -> Result<Vec<Result<Source, Problem>>> {
        let (mut all, mut bytes) = (Vec::new(), 0);
        for path in (self.list)()? {
            let source = self.read_one(&path);
            let text = source.as_ref().map_or("", |source| &source.text);
            bytes += text.len() as u64;
            ensure!(bytes <= ALL_FILES.bytes, "{}: {ALL_FILES} in all", path.display());
            if !(self.is_recursive && has_key(text, "tests") && !has_key(text, "domain")) {
                all.push(source);
            }
        }
        let path = self.path.as_ref().filter(|_| all.is_empty());
        path.map_or(Ok(all), |path| {
            Err(anyhow::anyhow!("{}: there are only tests here", path.display()))
        })
    }

    fn read_one(&self, path: &Path) -> Result<Source, Problem> {
        let name = path.display().to_string();
        let read = || {
            // Opening a pipe would wait for a writer, and no later change would be loaded.
            let is_named = self.path.as_deref().is_none_or(|named| named == path);
            ensure!(
                is_named || path.is_file() || path.is_dir() || !path.exists(),
                "not a regular file"
            );
            read_source(name.clone(), files::open(path)?)
        };
        read().map_err(|error| {
            // The error starts with the file's name, and perhaps a line.
            let text = format!("{error:#}");
            let text =
                text.strip_prefix(&name).and_then(|rest| rest.strip_prefix(':')).unwrap_or(&text);
            let numbered =
                text.split_once(':').and_then(|(line, cause)| Some((line.parse().ok()?, cause)));
            let (line, cause) = numbered.unwrap_or((0, text));
            Origin { file: name.as_str().into(), line }.problem(cause.trim_start())
        })
    }

    /// Fails if there are too many files. A `list` function calls this as it goes, so that it stops early.
    pub fn check_count(files: usize) -> Result<()> {
        ensure!(files <= MAX_FILES, "a directory has at most {MAX_FILES} YAML files");
        Ok(())
    }

    /// Fails with the error of every broken file.
    pub fn load(&self) -> Result<PolicySet> {
        self.compile_whole(&shared(self.read_each()?))
    }

    pub fn compile_whole(&self, files: &[File]) -> Result<PolicySet> {
        Ok(whole(self.compile(files, &LastGood::default(), &|_| Ok(())))?.0)
    }

    /// Compiles the files, and takes the domains of any broken ones from `last_good`.
    pub fn compile(
        &self,
        files: &[File],
        last_good: &LastGood,
        check: &dyn Fn(&PolicySet) -> Result<(), Problem>,
    ) -> Loaded {
        let root = self.path.as_deref().filter(|_| self.is_recursive);
        let mut loaded = Directory { files, root, last_good, check }.load();
        if let Some((policy, _)) = &mut loaded.policy {
            policy.warnings.extend(self.left_out());
        }
        loaded
    }

    /// Warns of the policy files that only `--recursive` would load.
    fn left_out(&self) -> Vec<Problem> {
        let directory = self.path.as_deref().filter(|path| !self.is_recursive && path.is_dir());
        let entries = directory.into_iter().flat_map(|path| walk(path, usize::MAX)).flatten();
        let below = entries.filter(|entry| entry.depth() > 1).take(MAX_ENTRIES_SEARCHED);
        let files = below.filter(|entry| entry.file_type().is_file() && is_yaml(entry.path()));
        let sources = files.filter_map(|entry| self.read_one(entry.path()).ok());
        let warn = |source: Source| {
            let cause = "this policy is in a subdirectory, so it is not loaded without --recursive";
            Origin { file: source.name, line: 1 }.problem(cause)
        };
        sources.filter(|source| has_key(&source.text, "domain")).map(warn).collect()
    }
}

pub fn shared(files: Vec<Result<Source, Problem>>) -> Vec<File> {
    files.into_iter().map(|file| file.map(Arc::new)).collect()
}

/// Fails unless no file is broken.
pub fn whole(Loaded { policy, broken }: Loaded) -> Result<(PolicySet, LastGood), Problems> {
    policy
        .filter(|_| broken.is_empty())
        .ok_or_else(|| Problems(broken.into_iter().map(|file| file.problem).collect()))
}

fn has_key(text: &str, key: &str) -> bool {
    FIRST_KEYS.captures_iter(text).any(|line| &line[1] == key)
}

fn is_yaml(path: &Path) -> bool {
    path.extension()
        .is_some_and(|end| end.eq_ignore_ascii_case("yaml") || end.eq_ignore_ascii_case("yml"))
}

/// Follows links, as a mounted ConfigMap needs, and passes over every name that starts with a dot.
fn walk(
    directory: &Path,
    depth: usize,
) -> impl Iterator<Item = Result<walkdir::DirEntry, walkdir::Error>> + use<> {
    let entries =
        WalkDir::new(directory).follow_links(true).max_depth(depth).sort_by_file_name().into_iter();
    entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()))
}

/// A link whose target has gone may have been a team's directory.
fn may_be_directory(path: &Path) -> bool {
    path.is_dir() || path.extension().is_none()
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Returns the file itself, or a directory's YAML files in name order. A subdirectory that cannot be listed is
/// among them, so that it is reported as a broken file is.
fn list(path: &Path, is_recursive: bool) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in walk(path, if is_recursive { usize::MAX } else { 1 }) {
        let found = match entry {
            Ok(entry) if entry.file_type().is_dir() || !is_yaml(entry.path()) => continue,
            Ok(entry) => entry.into_path(),
            Err(error) if error.depth() == 0 => return Err(error.into()),
            Err(error) => match error.path() {
                Some(found) if is_hidden(found) => continue,
                Some(found) if is_yaml(found) || (is_recursive && may_be_directory(found)) => {
                    found.to_owned()
                }
                _ => continue,
            },
        };
        files.push(found);
        PolicyFiles::check_count(files.len()).with_context(|| path.display().to_string())?;
    }
    let hint = if is_recursive { "" } else { ": --recursive reads its subdirectories" };
    ensure!(
        !files.is_empty(),
        "{}: no *.yaml or *.yml file in this directory{hint}",
        path.display()
    );
    Ok(files)
}

pub fn read_source(name: String, file: impl Read) -> Result<Source> {
    let text = files::read_text_from(&name, file, ONE_FILE)?;
    Ok(Source { name: name.into(), text })
}
