//! The flags of `serve` that say where budgets are kept.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use indexmap::IndexMap;

use super::positive_duration;
use crate::{
    policy::{DEFAULT_STORE, FailureAnswer, read_store_name},
    store::{ConnectionString, Location, PostgresSettings, RedisSettings, RedisUrl, StoreSettings},
    time::{self, Micros},
    tls::{ClientTls, Identity},
};

#[derive(clap::Args)]
pub struct StoreFlags {
    /// Where replicas share their budgets: redis://HOST:PORT, redis+unix:///PATH,
    /// redis+proxy://HOST:PORT, redis+cluster://H:P,H:P or redis+sentinel://H:P,H:P/NAME; rediss for TLS
    /// [default: this process's memory]
    // Kept as text here, because clap would repeat a bad URL with its password.
    #[arg(long, value_name = "URL", hide_env_values = true)]
    redis: Option<String>,

    /// A file with Redis's password. It is read for each new connection
    #[arg(long, value_name = "FILE")]
    redis_password_file: Option<PathBuf>,

    /// The CA of Redis's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    redis_ca_file: Option<PathBuf>,

    /// The certificate shown to Redis, for mutual TLS
    #[arg(long, value_name = "FILE", requires = "redis_key_file")]
    redis_cert_file: Option<PathBuf>,

    /// The private key of the certificate above
    #[arg(long, value_name = "FILE", requires = "redis_cert_file")]
    redis_key_file: Option<PathBuf>,

    /// The name that Redis's certificate must have [default: the URL's host]
    #[arg(long, value_name = "NAME")]
    redis_server_name: Option<String>,

    /// A further store, which limits pick with `store: NAME`: any URL that --redis takes,
    /// `memory`, or a PostgreSQL connection string as psql takes it, such as
    /// postgres://USER@HOST:PORT/DATABASE. Repeat it, or separate several with spaces
    #[arg(long, value_name = "NAME=URL", hide_env_values = true)]
    store: Vec<String>,

    /// As --redis-password-file, for a named store
    #[arg(long, value_name = "NAME=FILE", value_delimiter = ',')]
    store_password_file: Vec<String>,

    /// As --redis-ca-file, for a named store
    #[arg(long, value_name = "NAME=FILE", value_delimiter = ',')]
    store_ca_file: Vec<String>,

    /// As --redis-cert-file, for a named store
    #[arg(long, value_name = "NAME=FILE", value_delimiter = ',')]
    store_cert_file: Vec<String>,

    /// As --redis-key-file, for a named store
    #[arg(long, value_name = "NAME=FILE", value_delimiter = ',')]
    store_key_file: Vec<String>,

    /// As --redis-server-name, for a named store
    #[arg(long, value_name = "NAME=HOST", value_delimiter = ',')]
    store_server_name: Vec<String>,

    /// The longest wait for a store. If a caller's deadline is shorter, that applies
    #[arg(long, value_name = "DURATION", default_value = "250ms", value_parser = positive_duration)]
    store_timeout: Duration,

    /// What a limit does when its store fails, unless the policy says: allow (open), deny (closed), count in
    /// memory (local) or fail the call (error) [default: closed in PostgreSQL, and open elsewhere]
    #[arg(long, value_name = "ANSWER")]
    #[arg(value_parser = failure_answer(), ignore_case = true)]
    pub on_store_failure: Option<FailureAnswer>,

    /// How long PostgreSQL keeps a fixed window after its end, for usage reports
    #[arg(long, value_name = "DURATION", default_value = "400d", value_parser = time::parse_span)]
    usage_retention: Micros,

    /// How long PostgreSQL lists a call's charge, and lets it be settled
    #[arg(long, value_name = "DURATION", default_value = "45d", value_parser = time::parse_span)]
    charge_retention: Micros,

    /// The start of every key in Redis, and the name of the schema in PostgreSQL
    #[arg(long, value_name = "TEXT", default_value = "penstock", value_parser = key_prefix)]
    key_prefix: String,
}

enum StoreUrl {
    Redis(RedisUrl),
    /// It is read once its TLS flags are known.
    Postgres(String),
}

/// Parses a store's URL. Returns None for `memory`.
fn read_url(text: &str) -> Result<Option<StoreUrl>, String> {
    Ok(Some(match text {
        _ if text.eq_ignore_ascii_case("memory") => return Ok(None),
        _ if ConnectionString::is_meant_by(text) => StoreUrl::Postgres(text.to_owned()),
        _ => StoreUrl::Redis(text.parse::<RedisUrl>().map_err(|cause| cause.to_string())?),
    }))
}

/// What the flags say of one store.
#[derive(Default)]
struct Given {
    /// The flag that configured this store, for error messages.
    flag: String,
    /// None for memory.
    url: Option<StoreUrl>,
    password_file: Option<PathBuf>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    server_name: Option<String>,
}

impl StoreFlags {
    /// Returns the stores, with the default one first. `default_url` is used if `--redis` is not given.
    pub fn into_settings(
        self,
        default_url: Option<RedisUrl>,
        is_shadow: bool,
    ) -> Result<Vec<StoreSettings>> {
        let mut stores = self.read_urls(default_url)?;
        let all = &mut stores;
        assign(all, "--store-password-file", &self.store_password_file, |it| {
            &mut it.password_file
        })?;
        assign(all, "--store-ca-file", &self.store_ca_file, |it| &mut it.ca_file)?;
        assign(all, "--store-cert-file", &self.store_cert_file, |it| &mut it.cert_file)?;
        assign(all, "--store-key-file", &self.store_key_file, |it| &mut it.key_file)?;
        assign(all, "--store-server-name", &self.store_server_name, |it| &mut it.server_name)?;
        let settings =
            |(name, given)| Ok(StoreSettings { name, location: self.location(given, is_shadow)? });
        stores.into_iter().map(settings).collect()
    }

    fn read_urls(&self, default_url: Option<RedisUrl>) -> Result<IndexMap<String, Given>> {
        let url = match self.redis.as_deref() {
            None => default_url,
            Some("") => None,
            Some(url) if ConnectionString::is_meant_by(url) => {
                bail!("--redis: for PostgreSQL, give --store default=URL")
            }
            Some(url) => Some(url.parse().map_err(|cause| anyhow!("--redis: {cause}"))?),
        };
        let default = Given {
            flag: "--redis".into(),
            url: url.map(StoreUrl::Redis),
            password_file: self.redis_password_file.clone(),
            ca_file: self.redis_ca_file.clone(),
            cert_file: self.redis_cert_file.clone(),
            key_file: self.redis_key_file.clone(),
            server_name: self.redis_server_name.clone(),
        };
        let mut stores = IndexMap::from([(DEFAULT_STORE.to_owned(), default)]);
        for pair in self.store.iter().flat_map(|list| split_stores(list)) {
            let (name, url) = split_name("--store", &pair)?;
            let flag = format!("--store {name}");
            let has_redis_flag = self.redis.as_ref().is_some_and(|url| !url.is_empty());
            ensure!(name != DEFAULT_STORE || !has_redis_flag, "give --redis or {flag}, not both");
            let store = stores.entry(name).or_default();
            ensure!(store.flag != flag, "{flag} is given twice");
            store.url = read_url(url).map_err(|cause| anyhow!("{flag}: {cause}"))?;
            store.flag = flag;
        }
        Ok(stores)
    }

    fn location(&self, given: Given, is_shadow: bool) -> Result<Location> {
        let flag = given.flag;
        ensure!(
            given.cert_file.is_some() == given.key_file.is_some(),
            "{flag}: a certificate and its key go together"
        );
        let tls = ClientTls {
            ca_file: given.ca_file,
            identity: Identity::from_files(given.cert_file, given.key_file),
            server_name: given.server_name,
            ..ClientTls::default()
        };
        let url = match given.url {
            Some(StoreUrl::Redis(url)) => url,
            Some(StoreUrl::Postgres(url)) => {
                let url = ConnectionString::read(&url, tls, &|name| env::var(name).ok());
                let url = url.map_err(|cause| anyhow!("{flag}: {cause:#}"))?;
                return Ok(Location::Postgres(Box::new(PostgresSettings {
                    url,
                    password_file: given.password_file,
                    key_prefix: self.key_prefix.clone(),
                    is_shadow,
                    timeout: self.store_timeout,
                    usage_retention: self.usage_retention,
                    charge_retention: self.charge_retention,
                    clock: None,
                })));
            }
            None if !tls.is_given() && given.password_file.is_none() => {
                return Ok(Location::Memory);
            }
            None if flag == "--redis" => bail!("the --redis-* flags need --redis"),
            None => bail!("{flag}: memory takes neither a password nor TLS"),
        };
        ensure!(
            url.tls || !tls.is_given(),
            "{flag}: TLS flags are given, so the URL must start with rediss"
        );
        Ok(Location::Redis(Box::new(RedisSettings {
            url,
            password_file: given.password_file,
            tls,
            key_prefix: self.key_prefix.clone(),
            is_shadow,
            timeout: self.store_timeout,
            clock: None,
        })))
    }
}

/// Splits a list of stores at its spaces, except those inside a store such as `NAME=host=db user=u`.
fn split_stores(list: &str) -> Vec<String> {
    let (mut stores, mut is_in_pairs) = (Vec::<String>::new(), false);
    for word in list.split_inclusive(char::is_whitespace) {
        let (name, value) = word.trim_end().split_once('=').unwrap_or_default();
        let is_url = value.contains("://") && name != "password";
        let is_other = value.eq_ignore_ascii_case("memory") || ConnectionString::is_pairs(value);
        let starts_store = is_url || (is_other && !ConnectionString::has_parameter(name));
        match stores.last_mut() {
            Some(last) if is_in_pairs && !starts_store => *last += word,
            _ if word.trim().is_empty() => {}
            _ => {
                // There may be a space before the first parameter's equals sign.
                is_in_pairs =
                    ConnectionString::is_pairs(value) || ConnectionString::has_parameter(value);
                stores.push(word.to_owned());
            }
        }
    }
    stores
}

/// Reads `NAME=VALUE`. No error quotes it: a URL typed without its name may hold a password.
fn split_name<'a>(flag: &str, pair: &'a str) -> Result<(String, &'a str)> {
    let (name, value) = pair.split_once('=').unwrap_or_default();
    let name = read_store_name(name)
        .map_err(|cause| anyhow!("{flag} must start with NAME=, where {cause}"))?;
    Ok((name, value.trim()))
}

/// For each `NAME=VALUE` pair of a flag, sets `field` of the store called NAME to VALUE.
fn assign<T: for<'a> From<&'a str>>(
    stores: &mut IndexMap<String, Given>,
    flag: &str,
    pairs: &[String],
    field: fn(&mut Given) -> &mut Option<T>,
) -> Result<()> {
    for pair in pairs.iter().filter(|pair| !pair.is_empty()) {
        let (name, value) = split_name(flag, pair)?;
        let store = stores.get_mut(&name);
        let store = store.with_context(|| format!("{flag} {name} needs --store {name}=URL"))?;
        ensure!(field(store).replace(value.into()).is_none(), "{flag} {name} is given twice");
    }
    Ok(())
}

fn failure_answer() -> impl TypedValueParser<Value = FailureAnswer> {
    PossibleValuesParser::new(FailureAnswer::NAMES.map(|(name, _)| name)).try_map(|word| {
        let named =
            FailureAnswer::NAMES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
        named.map(|(_, answer)| answer).ok_or("no such answer")
    })
}

fn key_prefix(text: &str) -> Result<String, &'static str> {
    match text.contains(['{', '}']) {
        true => Err("braces would change which Redis Cluster slot a key falls in"),
        false => Ok(text.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_stores_is_split_only_between_stores() {
        let stores = [
            "a=host=db password=YQ== dbname=memory options='-c  a=b'",
            "b=host=db password=a://b",
            "user=redis://cache",
            "c=postgres://db?sslmode=disable",
            "d=memory",
        ];
        let split = super::split_stores(&format!(" {}", stores.join("  ")));
        assert_eq!(split.iter().map(|store| store.trim()).collect::<Vec<_>>(), stores);
    }
}
