//! Maps a statistic's dotted name to a metric name and labels, by rules in statsd_exporter's format.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use regex::Regex;
use serde::Deserialize;

use super::Environment;
use crate::{
    files::{self, SizeLimit},
    policy::read_plain_yaml,
};

const MAPPER_FILE: SizeLimit = SizeLimit { what: "a file of mappings", bytes: 1 << 20 };

/// The histogram buckets that Prometheus's clients use by default.
const BUCKETS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

#[derive(Default, Deserialize)]
#[serde(default)]
struct MapperFile {
    defaults: Mapping,
    mappings: Vec<Mapping>,
}

/// One rule of the file, or its `defaults`.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Mapping {
    r#match: String,
    match_type: Option<String>,
    match_metric_type: Option<String>,
    action: Option<String>,
    name: String,
    labels: BTreeMap<String, String>,
    scale: Option<f64>,
    #[serde(alias = "timer_type")]
    observer_type: Option<String>,
    buckets: Option<Vec<f64>>,
    histogram_options: Option<Box<Mapping>>,
}

impl Mapping {
    fn new(pattern: &str, name: &str, labels: &[(&str, &str)]) -> Self {
        let labels = labels.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect();
        Self { r#match: pattern.into(), name: name.into(), labels, ..Self::default() }
    }

    fn regex(self) -> Self {
        Self { match_type: Some("regex".into()), ..self }
    }

    fn buckets(&self) -> Option<Vec<f64>> {
        self.histogram_options
            .as_ref()
            .and_then(|options| options.buckets.clone())
            .or(self.buckets.clone())
    }
}

pub struct Series {
    pub name: String,
    pub labels: Vec<(String, String)>,
    pub scale: f64,
    /// The bucket bounds, if a timer is exported as a histogram.
    pub buckets: Option<Vec<f64>>,
}

pub struct Mapper {
    /// Globs come before regular expressions, wherever they stand in the file.
    rules: Vec<(Regex, Mapping)>,
    defaults: Mapping,
}

impl Mapper {
    pub fn for_prometheus(env: &Environment) -> Result<Self> {
        let Some(path) = env.get("PROMETHEUS_MAPPER_YAML") else {
            return Self::new(default_mappings(
                env.flag("PROMETHEUS_RESPONSE_TIME_AS_MILLISECONDS")?,
            ));
        };
        let read = || Self::new(read_plain_yaml(&files::read_text(path.as_ref(), MAPPER_FILE)?)?);
        // Fall back to the defaults: Envoy Gateway mounts this file as optional, and no limit depends on it.
        read().or_else(|error| {
            tracing::warn!(
                path,
                error = format!("{error:#}"),
                "PROMETHEUS_MAPPER_YAML cannot be used, so the default mapping is"
            );
            Self::new(default_mappings(false))
        })
    }

    pub fn for_dogstatsd(env: &Environment) -> Result<Self> {
        let mut mappings = Vec::new();
        for id in env.text("USE_DOG_STATSD_MOGRIFIERS", "").split(',').filter(|id| !id.is_empty()) {
            let variable = |ending| format!("DOG_STATSD_MOGRIFIER_{}_{ending}", id.to_uppercase());
            let needed = |ending| {
                env.get(&variable(ending))
                    .with_context(|| format!("{} is missing", variable(ending)))
            };
            let labels = env.pairs(&variable("TAGS"), ':')?.into_iter().collect();
            mappings.push(Mapping {
                labels,
                ..Mapping::new(&needed("PATTERN")?, &needed("NAME")?, &[]).regex()
            });
        }
        Self::new(MapperFile { mappings, ..MapperFile::default() })
            .context("USE_DOG_STATSD_MOGRIFIERS")
    }

    fn new(MapperFile { defaults, mut mappings }: MapperFile) -> Result<Self> {
        let is_regex = |rule: &Mapping| {
            rule.match_type
                .as_ref()
                .or(defaults.match_type.as_ref())
                .is_some_and(|kind| kind == "regex")
        };
        mappings.sort_by_key(is_regex);
        // Rewrite `$1` as `${1}`, or `$1_total` would be read as a group called `1_total`.
        let reference = Regex::new(r"\$([0-9]+)")?;
        let compile = |mut rule: Mapping| {
            let glob = || format!("^{}$", regex::escape(&rule.r#match).replace(r"\*", "([^.]*)"));
            let pattern = Regex::new(&if is_regex(&rule) { rule.r#match.clone() } else { glob() })?;
            for template in rule.labels.values_mut().chain([&mut rule.name]) {
                *template = reference.replace_all(template, "$${$1}").into_owned();
            }
            Ok((pattern, rule))
        };
        Ok(Self { rules: mappings.into_iter().map(compile).collect::<Result<_>>()?, defaults })
    }

    /// Returns a statistic's series, or None if a rule drops it. A name that no rule matches is kept.
    pub fn map(&self, name: &str, is_timer: bool) -> Option<Series> {
        let kinds: &[&str] = if is_timer { &["observer", "timer"] } else { &["counter"] };
        let mut rules = self.rules.iter().filter(|(_, rule)| {
            rule.match_metric_type.as_deref().is_none_or(|kind| kinds.contains(&kind))
        });
        let found = rules.find_map(|(pattern, rule)| Some((pattern.captures(name)?, rule)));
        let rule = found.as_ref().map_or(&self.defaults, |(_, rule)| rule);
        let fill = |template: &str| {
            let mut text = String::new();
            found.as_ref().inspect(|(captures, _)| captures.expand(template, &mut text));
            text
        };
        let is_histogram = rule
            .observer_type
            .as_ref()
            .or(self.defaults.observer_type.as_ref())
            .is_some_and(|kind| kind == "histogram");
        (rule.action.as_deref() != Some("drop")).then(|| Series {
            name: if found.is_some() { fill(&rule.name) } else { name.to_owned() },
            labels: rule
                .labels
                .iter()
                .map(|(key, template)| (key.clone(), fill(template)))
                .collect(),
            scale: rule.scale.unwrap_or(1.0),
            buckets: is_histogram
                .then(|| rule.buckets().or(self.defaults.buckets()).unwrap_or(BUCKETS.into())),
        })
    }
}

/// Returns the mappings that the Go service uses when no file is named.
fn default_mappings(in_milliseconds: bool) -> MapperFile {
    let method = [("grpc_method", "$1")];
    let of_rules = r"^ratelimit\.service\.rate_limit\.([^.]*)\.([^.]*)";
    let stat = "(?<stat>near_limit|over_limit|total_hits|within_limit|shadow_mode)";
    let name = "ratelimit_service_rate_limit_${stat}";
    let labels = [("domain", "$1"), ("key1", "$2"), ("key2", "$3")];
    let mappings = vec![
        Mapping::new(&format!(r"{of_rules}\.{stat}$"), name, &labels[..2]).regex(),
        Mapping::new(&format!(r"{of_rules}\.([^.]*)(\..*)?\.{stat}"), name, &labels).regex(),
        Mapping::new(
            "ratelimit.service.call.should_rate_limit.*",
            "ratelimit_service_should_rate_limit_error",
            &[("err_type", "$1")],
        ),
        Mapping::new(
            "ratelimit_server.*.total_requests",
            "ratelimit_service_total_requests",
            &method,
        ),
        Mapping {
            scale: (!in_milliseconds).then_some(0.001),
            observer_type: Some("histogram".into()),
            ..Mapping::new(
                "ratelimit_server.*.response_time",
                "ratelimit_service_response_time_seconds",
                &method,
            )
        },
    ];
    MapperFile { mappings, ..MapperFile::default() }
}
