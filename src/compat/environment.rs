//! The Go service's variables, read as it reads them.

use std::{collections::HashMap, str::FromStr, time::Duration};

use anyhow::{Context, Result, bail};

/// Variables that tune machinery which Penstock does not have. None changes what is enforced or secured.
const IGNORED_PREFIXES: [&str; 22] = [
    "CONFIG_GRPC_XDS_SERVER_CONNECT_RETRY_INTERVAL",
    "EXPIRATION_JITTER_MAX_SECONDS",
    "GRPC_MAX_CONNECTION_AGE_GRACE",
    "GRPC_SERVER_TLS_CA_CERT",
    "LIMIT_PER_UNIT_HEADERS_ENABLED",
    "LIMIT_REQUEST_",
    "LOCAL_CACHE_SIZE_IN_BYTES",
    "MEMCACHE_",
    "REDIS_CLUSTER_PIPELINE_",
    "REDIS_PERSECOND_CLUSTER_PIPELINE_",
    "REDIS_PERSECOND_PIPELINE_",
    "REDIS_PERSECOND_POOL_",
    "REDIS_PERSECOND_TIMEOUT",
    "REDIS_PIPELINE_",
    "REDIS_POOL_",
    "REDIS_STARTUP_",
    "REDIS_TIMEOUT",
    "SANITIZE_DESCRIPTOR_METRIC_DOTS",
    "XDS_CLIENT_BACKOFF_",
    "XDS_CLIENT_MAX_MSG_SIZE_IN_BYTES",
    "GOMAXPROCS",
    "GOMEMLIMIT",
];

/// Variables that identify a deployment of the Go service: it needs some of them, and nothing else sets them.
/// `REDIS_URL` is not among them, since many platforms set it for every program.
const TELLTALES: [&str; 8] = [
    "CONFIG_GRPC_XDS_SERVER_URL",
    "CONFIG_TYPE",
    "REDIS_SOCKET_TYPE",
    "RUNTIME_APPDIRECTORY",
    "RUNTIME_IGNOREDOTFILES",
    "RUNTIME_ROOT",
    "RUNTIME_SUBDIRECTORY",
    "RUNTIME_WATCH_ROOT",
];

pub struct Environment(HashMap<String, String>);

impl FromIterator<(String, String)> for Environment {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(variables: I) -> Self {
        Self(variables.into_iter().collect())
    }
}

impl Environment {
    pub fn of_process() -> Self {
        let all = std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
        all.collect()
    }

    /// The variables which show that this process was set up to be the Go service.
    pub fn telltales(&self) -> Vec<&'static str> {
        TELLTALES.into_iter().filter(|name| self.get(name).is_some()).collect()
    }

    /// None if the variable is unset or empty.
    pub fn get(&self, name: &str) -> Option<String> {
        self.0.get(name).filter(|value| !value.is_empty()).cloned()
    }

    /// Unlike [`Self::get`], this keeps an empty value.
    pub fn text(&self, name: &str, default: &str) -> String {
        self.0.get(name).map_or(default, String::as_str).to_owned()
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        self.flag_or(name, false)
    }

    pub fn flag_or(&self, name: &str, default: bool) -> Result<bool> {
        match self.get(name).map(|value| value.to_lowercase()).as_deref() {
            None => Ok(default),
            Some("1" | "t" | "true") => Ok(true),
            Some("0" | "f" | "false") => Ok(false),
            Some(other) => bail!("{name} must be true or false, not {other:?}"),
        }
    }

    pub fn parse<T: FromStr>(&self, name: &str, default: T) -> Result<T> {
        let parse =
            |text: String| text.parse().ok().with_context(|| format!("{name} cannot be {text:?}"));
        self.get(name).map_or(Ok(default), parse)
    }

    /// None if the variable is unset, empty or zero.
    pub fn duration(&self, name: &str) -> Result<Option<Duration>> {
        let Some(text) = self.get(name).filter(|text| text != "0") else { return Ok(None) };
        let span =
            crate::time::parse_span(&text).map_err(anyhow::Error::msg).context(name.to_owned())?;
        Ok((span > 0).then(|| Duration::from_micros(span)))
    }

    /// Reads a list such as `a:1,b:2`.
    pub fn pairs(&self, name: &str, separator: char) -> Result<Vec<(String, String)>> {
        let pair = |text: &str| {
            text.split_once(separator).map(|(key, value)| (key.trim().to_owned(), value.to_owned()))
        };
        let pairs =
            self.get(name).map_or(Some(Vec::new()), |text| text.split(',').map(pair).collect());
        pairs.with_context(|| format!("{name} must be a list of KEY{separator}VALUE"))
    }

    /// Reads the variables `{prefix}HOST` and `{prefix}PORT`.
    pub fn address(&self, prefix: &str, default_host: &str, default_port: u16) -> Result<String> {
        let host = self.get(&format!("{prefix}HOST")).unwrap_or(default_host.into());
        let port = self.parse(&format!("{prefix}PORT"), default_port)?;
        Ok(match host.trim_matches(['[', ']']) {
            // In Go, this address listens on IPv6 too.
            "0.0.0.0" => format!(":{port}"),
            host if host.contains(':') => format!("[{host}]:{port}"),
            host => format!("{host}:{port}"),
        })
    }

    pub fn warn_of_ignored(&self) {
        let is_unused =
            |name: &&String| IGNORED_PREFIXES.iter().any(|start| name.starts_with(start));
        let mut unused: Vec<_> = self.0.keys().filter(is_unused).map(String::as_str).collect();
        unused.sort_unstable();
        if !unused.is_empty() {
            tracing::warn!(variables = unused.join(","), "these have no effect on Penstock");
        }
    }
}
