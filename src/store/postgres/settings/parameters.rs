//! libpq's parameters, gathered from a connection string, a service file and the `PG*` variables.
//!
//! The driver parses the string. It refuses parameters that it does not know, such as `sslrootcert`, so the
//! string is first cut into its parameters. No error quotes the string, which may hold a password.

use std::{collections::BTreeMap, path::PathBuf, sync::LazyLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use regex::Regex;
use tokio_postgres::{Config, config::Host};

use crate::tls::read_secret;

/// Looks up an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

const URL_FORM: &str = "expected postgres://USER@HOST:PORT/DATABASE, with any of @ / ? & in a \
                        password percent-encoded";
const PAIRS_FORM: &str =
    "expected KEY=VALUE pairs, with single quotes around a value that has spaces";

/// Each parameter that has a variable, and that variable.
const VARIABLES: [(&str, &str); 30] = [
    ("application_name", "PGAPPNAME"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("client_encoding", "PGCLIENTENCODING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("dbname", "PGDATABASE"),
    ("gssencmode", "PGGSSENCMODE"),
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("load_balance_hosts", "PGLOADBALANCEHOSTS"),
    ("options", "PGOPTIONS"),
    ("passfile", "PGPASSFILE"),
    ("password", "PGPASSWORD"),
    ("port", "PGPORT"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("requiressl", "PGREQUIRESSL"),
    ("service", "PGSERVICE"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("sslcert", "PGSSLCERT"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslkey", "PGSSLKEY"),
    ("sslmode", "PGSSLMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslsni", "PGSSLSNI"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("user", "PGUSER"),
];

/// Captures a URL's login, the rest up to its query, and the query.
static URL: LazyLock<Regex> = LazyLock::new(|| {
    pattern(r"(?si)^postgres(?:ql)?://(?:([^@/]*(?:@[^@/?]*)*)@)?([^?]*)(?:\?(.*))?$")
});
/// Captures the first key of the other form, and its value with any quotes.
static PAIR: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(?s)^\s*(\w+)\s*=\s*('(?:\\.|[^'\\])*'|(?:\\.|\S)*)"));

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is a constant")
}

pub fn is_url(text: &str) -> bool {
    URL.is_match(text)
}

/// Whether the text starts as `host=db user=penstock` does.
pub fn is_pairs(text: &str) -> bool {
    PAIR.is_match(text)
}

/// Whether the name is that of one of the common parameters.
pub fn is_known(name: &str) -> bool {
    VARIABLES.iter().any(|(key, _)| *key == name)
}

#[derive(Default)]
pub struct Parameters {
    values: BTreeMap<String, String>,
    /// The string's keys, in its order.
    keys: Vec<String>,
}

impl Parameters {
    /// The string wins over its service, which wins over the environment.
    pub fn gather(text: &str, environment: Environment) -> Result<Self> {
        let mut all = Self::default();
        match URL.captures(text) {
            Some(url) => {
                let part = |number| url.get(number).map_or("", |found| found.as_str());
                all.read_url(part(1), part(2))?;
                all.read_query(part(3))?;
            }
            None => all.read_pairs(text)?,
        }
        if let Some(service) =
            all.values.get("service").cloned().or_else(|| environment("PGSERVICE"))
        {
            all.add_service(&service, environment)?;
        }
        for (key, variable) in VARIABLES {
            environment(variable).into_iter().for_each(|value| all.add_default(key, value));
        }
        all.values.retain(|key, value| !value.is_empty() && key != "service");
        Ok(all)
    }

    pub fn take(&mut self, key: &str) -> Option<String> {
        self.values.remove(key)
    }

    pub fn add_default(&mut self, key: &str, value: String) {
        self.values.entry(key.to_owned()).or_insert(value);
    }

    /// Has the driver read the parameters that have not been taken.
    pub fn into_config(self) -> Result<Config> {
        let pair = |(key, value): (&String, &String)| {
            format!("{key}='{}' ", value.replace('\\', r"\\").replace('\'', r"\'"))
        };
        let text: String = self.values.iter().map(pair).collect();
        text.parse().map_err(|error| self.explain(error))
    }

    /// The driver's error names a parameter, and never its value. But what follows a password may be part of it.
    fn explain(&self, error: tokio_postgres::Error) -> anyhow::Error {
        let cause = error.into_source().map(|cause| cause.to_string()).unwrap_or_default();
        let follows_password = |keys: &[String]| {
            keys[0] == "password" && cause == format!("unknown option `{}`", keys[1])
        };
        match self.keys.windows(2).any(follows_password) {
            true => {
                anyhow!("the option after the password is unknown: quote or encode the password")
            }
            false => anyhow!("{cause}: see \"Connecting\" in docs/postgres.md"),
        }
    }

    fn set(&mut self, key: &str, value: impl Into<String>) {
        self.keys.push(key.to_ascii_lowercase());
        self.values.insert(key.to_ascii_lowercase(), value.into());
    }

    /// `rest` is the hosts and the path.
    fn read_url(&mut self, login: &str, rest: &str) -> Result<()> {
        // Otherwise part of a password would be shown as the database's name.
        ensure!(!rest.contains('@'), URL_FORM);
        let url = format!("postgres://{}@{rest}", login.replace('@', "%40"));
        let config: Config = url.parse().map_err(|_| anyhow!(URL_FORM))?;
        let host = |host: &Host| match host {
            Host::Tcp(name) => name.clone(),
            Host::Unix(directory) => directory.display().to_string(),
        };
        let hosts: Vec<_> = config.get_hosts().iter().map(host).collect();
        let ports: Vec<_> = config.get_ports().iter().map(u16::to_string).collect();
        // The driver fills in 5432, but a lone host without a port takes PGPORT.
        let authority = rest.split('/').next().unwrap_or_default();
        let has_port = hosts.len() > 1 || authority.rfind(':') > authority.rfind(']');
        let password = String::from_utf8_lossy(config.get_password().unwrap_or_default());
        for (key, value) in [
            ("user", config.get_user().unwrap_or_default()),
            ("password", &password),
            ("host", &hosts.join(",")),
            ("port", &if has_port { ports.join(",") } else { String::new() }),
            ("dbname", config.get_dbname().unwrap_or_default()),
        ] {
            if !value.is_empty() {
                self.set(key, value);
            }
        }
        Ok(())
    }

    fn read_query(&mut self, query: &str) -> Result<()> {
        let decoded = |part| percent_decode_str(part).decode_utf8_lossy();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').context(URL_FORM)?;
            match (&*decoded(key), &*decoded(value)) {
                // JDBC's spelling, which libpq takes in a URL.
                ("ssl", "true") => self.set("sslmode", "require"),
                (key, _)
                    if key.is_empty()
                        || key.contains(|c: char| !c.is_alphanumeric() && c != '_') =>
                {
                    bail!(URL_FORM)
                }
                (key, value) => self.set(key, value),
            }
        }
        Ok(())
    }

    fn read_pairs(&mut self, mut text: &str) -> Result<()> {
        while !text.trim().is_empty() {
            let pair = PAIR.captures(text).context(PAIRS_FORM)?;
            // The driver removes the quotes and escapes. It takes any text as a user's name.
            let quoted = if pair[2].is_empty() { "''" } else { &pair[2] };
            let read: Config = format!("user={quoted}").parse().map_err(|_| anyhow!(PAIRS_FORM))?;
            self.set(&pair[1], read.get_user().unwrap_or_default());
            text = &text[pair[0].len()..];
        }
        Ok(())
    }

    /// Adds the section `[name]` of the first service file that has one.
    fn add_service(&mut self, name: &str, environment: Environment) -> Result<()> {
        let under =
            |variable, file| environment(variable).map(|root| PathBuf::from(root).join(file));
        let own = environment("PGSERVICEFILE").map(PathBuf::from);
        let files =
            [own.or(under("HOME", ".pg_service.conf")), under("PGSYSCONFDIR", "pg_service.conf")];
        for file in files.into_iter().flatten().filter(|file| file.exists()) {
            let text = read_secret(&file)?;
            let lines = text.lines().map(str::trim);
            let mut section = lines.skip_while(|line| *line != format!("[{name}]"));
            if section.next().is_none() {
                continue;
            }
            let section = section.take_while(|line| !line.starts_with('['));
            for line in section.filter(|line| !line.is_empty() && !line.starts_with('#')) {
                let form = || format!("{}: a line of [{name}] is not KEY=VALUE", file.display());
                let (key, value) = line.split_once('=').with_context(form)?;
                self.add_default(key.trim(), value.trim().to_owned());
            }
            return Ok(());
        }
        bail!("no service file has the service {name:?}: PGSERVICEFILE names the file")
    }
}
