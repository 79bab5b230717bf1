//! Compiles a directory of files that different teams own. A broken file holds back only its own domains, which
//! keep the files that they last loaded with.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{Arc, LazyLock},
};

use foldhash::{HashMap, HashSet};
use regex::Regex;

use super::{
    Dialect, Origin, PolicySet, Problem, Record, Source,
    compile::{DomainError, MAX_ERRORS, compile_documents, domain_of, parse},
};

/// Finds the domains of a file that cannot be parsed.
static DOMAIN_LINE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?m)^[\s{]*["']?domain["']?\s*:[ \t]*["']?([^\s"',#{}\[]+)"#)
        .expect("the pattern is a constant")
});

/// A file's text, or why it cannot be read.
pub type File = Result<Arc<Source>, Problem>;

/// The files from which each domain in force was compiled.
#[derive(Clone, Default)]
pub struct LastGood(BTreeMap<String, Vec<Arc<Source>>>);

#[derive(Clone, Debug)]
pub struct BrokenFile {
    pub problem: Problem,
    /// The domains that it holds back.
    pub domains: BTreeSet<String>,
    /// All the domains of the team whose file it is.
    pub team_domains: Vec<String>,
}

pub struct Loaded {
    /// `None` if the errors could not be kept to some domains, so that nothing may change.
    pub policy: Option<(PolicySet, LastGood)>,
    /// In order of name.
    pub broken: Vec<BrokenFile>,
}

pub struct Directory<'a> {
    pub files: &'a [File],
    /// If set, a domain belongs to one of this directory's subdirectories.
    pub root: Option<&'a Path>,
    pub last_good: &'a LastGood,
    /// Refuses a policy that this server cannot run.
    pub check: &'a dyn Fn(&PolicySet) -> Result<(), Problem>,
}

struct Parsed<'a> {
    source: &'a Arc<Source>,
    documents: Vec<Record<'a>>,
    warnings: Vec<Problem>,
}

impl<'a> Parsed<'a> {
    fn new(source: &'a Arc<Source>) -> Result<Self, Problem> {
        let mut warnings = Vec::new();
        Ok(Self { documents: parse(source, Dialect::Native, &mut warnings)?, source, warnings })
    }

    fn domains(&self) -> impl Iterator<Item = &str> {
        self.documents.iter().map(domain_of)
    }
}

/// A document, with the file that it is from.
type Part<'p> = (&'p Parsed<'p>, &'p Record<'p>);

fn domains_held_by(broken: &[BrokenFile]) -> BTreeSet<String> {
    broken.iter().flat_map(|file| file.domains.clone()).collect()
}

fn have_one_name(one: &str, other: &str) -> bool {
    Path::new(one).file_name() == Path::new(other).file_name()
}

impl Directory<'_> {
    pub fn load(&self) -> Loaded {
        let mut broken = Vec::new();
        let policy = self.compile(&mut broken);
        broken.sort_by_key(|file| (file.problem.origin.file.clone(), file.problem.origin.line));
        Loaded { policy, broken }
    }

    fn compile(&self, broken: &mut Vec<BrokenFile>) -> Option<(PolicySet, LastGood)> {
        let mut parsed = self.parse_all(broken)?;
        self.drop_trespassers(&mut parsed, broken);
        // The first round has only the new files, so that it finds all their errors.
        let mut held = BTreeSet::new();
        loop {
            let earlier = self.earlier_files(&held);
            let lacks_a_file = domains_held_by(broken);
            let errors = match self.compile_round(&parsed, &earlier, &held, &lacks_a_file) {
                Ok(compiled) if held == lacks_a_file => return Some(compiled),
                Ok(_) => Vec::new(),
                Err(errors) => errors,
            };
            for DomainError { problem, domain } in errors {
                let file = parsed.iter().filter(|file| file.source.name == problem.origin.file);
                let named = file
                    .flat_map(Parsed::domains)
                    .chain([&*domain])
                    .filter(|name| !name.is_empty());
                broken.push(self.broken_file(problem.clone(), named.collect()));
            }
            let to_hold = domains_held_by(broken);
            if to_hold == held || broken.len() >= MAX_ERRORS {
                return None;
            }
            held = to_hold;
        }
    }

    /// Returns `None` if the files are too large together, or too many of them are broken.
    fn parse_all(&self, broken: &mut Vec<BrokenFile>) -> Option<Vec<Parsed<'_>>> {
        let sources = || self.files.iter().flatten().map(|source| &**source);
        // A file that is too large by itself is refused before it is parsed, and is only its owner's trouble.
        if self.files.len() > 1 && Source::check_sizes(sources()).is_err() {
            let fits = |source: &&Source| Source::check_sizes([*source]).is_ok();
            if let Err(problem) = Source::check_sizes(sources().filter(fits)) {
                broken.push(BrokenFile {
                    problem,
                    domains: BTreeSet::new(),
                    team_domains: Vec::new(),
                });
                return None;
            }
        }
        let mut parsed = Vec::new();
        for file in self.files {
            match file.as_ref().map_err(Clone::clone).and_then(Parsed::new) {
                Ok(file) => parsed.push(file),
                Err(_) if broken.len() == MAX_ERRORS => return None,
                Err(problem) => {
                    let lines =
                        DOMAIN_LINE.captures_iter(file.as_ref().map_or("", |source| &source.text));
                    let named =
                        lines.filter_map(|line| Some(line.get(1)?.as_str())).take(MAX_ERRORS);
                    broken.push(self.broken_file(problem, named.collect()));
                }
            }
        }
        Some(parsed)
    }

    /// The subdirectory of the root that a file is in, or "" if it is in none.
    fn team_of<'n>(&self, file: &'n str) -> &'n str {
        let below = self.root.and_then(|root| Path::new(file).parent()?.strip_prefix(root).ok());
        below.and_then(|path| path.iter().next()?.to_str()).unwrap_or_default()
    }

    fn last_team_of(&self, domain: &str) -> Option<&str> {
        Some(self.team_of(&self.last_good.0.get(domain)?.first()?.name))
    }

    fn names(&self) -> HashSet<&str> {
        let files = self.files.iter();
        files.map(|file| file.as_ref().map_or_else(|it| &*it.origin.file, |it| &*it.name)).collect()
    }

    /// Whether the file `name`, of another team, may be where some of a domain's last good rules have been moved to.
    fn may_have_moved(&self, domain: &str, name: &str) -> bool {
        let Some(files) = self.last_good.0.get(domain) else { return false };
        let (present, team) = (self.names(), self.last_team_of(domain));
        let known: HashSet<_> =
            self.last_good.0.values().flatten().map(|file| &*file.name).collect();
        let owner_has_new_file =
            present.difference(&known).any(|new| Some(self.team_of(new)) == team);
        let has_gone = |file: &Arc<Source>| !present.contains(&*file.name);
        let mut namesakes = files.iter().filter(|file| have_one_name(&file.name, name));
        !owner_has_new_file && (namesakes.any(has_gone) || files.iter().all(has_gone))
    }

    /// A broken file holds back the domains that it had, and those of `named` that another team does not still have.
    fn broken_file(&self, problem: Problem, named: Vec<&str>) -> BrokenFile {
        let (name, team) = (&*problem.origin.file, self.team_of(&problem.origin.file));
        let is_own = |domain: &&str| {
            self.last_team_of(domain).is_none_or(|owner| owner == team)
                || self.may_have_moved(domain, name)
        };
        let mut domains: BTreeSet<_> =
            named.into_iter().filter(is_own).map(str::to_owned).collect();
        let with_file = |is_it: &dyn Fn(&str) -> bool| -> Vec<String> {
            let all = self.last_good.0.iter();
            all.filter(|(_, files)| files.iter().any(|file| is_it(&file.name)))
                .map(|(domain, _)| domain.clone())
                .collect()
        };
        // The name is a directory's if that could not be listed.
        domains.extend(with_file(&|file| Path::new(file).starts_with(name)));
        if domains.is_empty() {
            // It may be the new name, or the new place, of a file that has gone.
            let present = self.names();
            let gone = |is_like: &dyn Fn(&str) -> bool| {
                with_file(&|file| is_like(file) && !present.contains(file))
            };
            domains.extend(gone(&|file| self.team_of(file) == team));
            let namesakes = gone(&|file| have_one_name(file, name)).into_iter();
            domains.extend(namesakes.filter(|domain| self.may_have_moved(domain, name)));
        }
        let team_domains = with_file(&|file| !team.is_empty() && self.team_of(file) == team);
        BrokenFile { problem, domains, team_domains }
    }

    /// Refuses each file that names another team's domain. A domain stays with its team while that has a file for
    /// it, and otherwise goes to the first team that names it.
    fn drop_trespassers(&self, parsed: &mut Vec<Parsed>, broken: &mut Vec<BrokenFile>) {
        let mut owners = HashMap::<String, Origin>::default();
        for file in broken.iter() {
            let team = Some(self.team_of(&file.problem.origin.file));
            for domain in &file.domains {
                let last = self.last_good.0.get(domain).and_then(|files| files.first());
                // A broken "file" at the top may be the team's whole directory.
                let last = last.filter(|_| self.last_team_of(domain) == team || team == Some(""));
                owners.extend(
                    last.map(|it| (domain.clone(), Origin { file: it.name.clone(), line: 0 })),
                );
            }
        }
        let documents = || parsed.iter().flat_map(|file| &file.documents);
        let is_at_home = |document: &&Record| {
            self.last_team_of(domain_of(document)) == Some(self.team_of(&document.origin.file))
        };
        for document in documents().filter(is_at_home).chain(documents()) {
            owners.entry(domain_of(document).to_owned()).or_insert_with(|| document.origin.clone());
        }
        let is_foreign = |document: &&Record| {
            self.team_of(&owners[domain_of(document)].file) != self.team_of(&document.origin.file)
        };
        parsed.retain(|file| {
            let Some(foreign) = file.documents.iter().find(is_foreign) else { return true };
            let (domain, owner) = (domain_of(foreign), &owners[domain_of(foreign)]);
            let cause =
                format!("the domain {domain:?} belongs to another directory: it is at {owner}");
            let is_held = |document: &&Record| {
                !is_foreign(document) || self.may_have_moved(domain_of(document), &file.source.name)
            };
            let held = file.documents.iter().filter(is_held).map(domain_of);
            broken.push(self.broken_file(foreign.origin.problem(cause), held.collect()));
            false
        });
    }

    /// Parses the last good files of the held domains, and returns each with the domains to take from it.
    fn earlier_files(&self, held: &BTreeSet<String>) -> Vec<(Parsed<'_>, Vec<&str>)> {
        let mut files = indexmap::IndexMap::<_, (&Arc<Source>, Vec<&str>)>::new();
        for (domain, sources) in
            self.last_good.0.iter().filter(|(domain, _)| held.contains(*domain))
        {
            for source in sources {
                files.entry(Arc::as_ptr(source)).or_insert((source, Vec::new())).1.push(domain);
            }
        }
        // A domain's rules keep the order of its files.
        files.sort_by_cached_key(|_, (source, _)| Path::new(&*source.name).to_owned());
        files
            .into_values()
            .filter_map(|(source, domains)| Some((Parsed::new(source).ok()?, domains)))
            .collect()
    }

    fn compile_round(
        &self,
        parsed: &[Parsed],
        earlier: &[(Parsed, Vec<&str>)],
        held: &BTreeSet<String>,
        lacks_a_file: &BTreeSet<String>,
    ) -> Result<(PolicySet, LastGood), Vec<DomainError>> {
        let (mut parts, mut warnings) = (Vec::<Part>::new(), Vec::new());
        for file in parsed {
            let new = file.documents.iter().filter(|document| !held.contains(domain_of(document)));
            parts.extend(new.map(|document| (file, document)));
            warnings.extend(file.warnings.iter().cloned());
        }
        for (file, domains) in earlier {
            let kept =
                file.documents.iter().filter(|document| domains.contains(&domain_of(document)));
            parts.extend(kept.map(|document| (file, document)));
        }
        let documents = parts.iter().map(|(_, document)| *document);
        let policy = compile_documents(documents, warnings, Dialect::Native, |domain| {
            lacks_a_file.contains(domain)
        })?;
        if held == lacks_a_file {
            (self.check)(&policy)
                .map_err(|problem| vec![DomainError { problem, domain: String::new() }])?;
        }
        let mut last_good = LastGood::default();
        for (file, document) in parts {
            let sources = last_good.0.entry(domain_of(document).to_owned()).or_default();
            if sources.last().is_none_or(|last| !Arc::ptr_eq(last, file.source)) {
                sources.push(file.source.clone());
            }
        }
        Ok((policy, last_good))
    }
}
