//! The Go service's Redis servers: the main one, and one for per-second limits.

use anyhow::{Result, anyhow, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Environment, NativeFlags};
use crate::{
    store::{Location, RedisSettings, RedisUrl, StoreSettings},
    tls::{Checks, ClientTls, Identity},
};

/// The name of the store for classic limits whose period is one second.
pub const PER_SECOND: &str = "per_second";

/// Returns the main Redis's URL from the Go service's variables, or None if `PENSTOCK_REDIS` is set.
pub fn default_redis_url(env: &Environment, native: &NativeFlags) -> Result<Option<RedisUrl>> {
    if !["", "redis"].contains(&&*env.text("BACKEND_TYPE", "")) {
        bail!("BACKEND_TYPE must be redis: Penstock keeps budgets nowhere else");
    }
    (!native.is_set("redis")).then(|| url(env, "REDIS")).transpose()
}

/// Applies the Go service's variables to `stores`, built from the native flags and [`default_redis_url`].
pub fn settings(
    env: &Environment,
    native: &NativeFlags,
    mut stores: Vec<StoreSettings>,
) -> Result<Vec<StoreSettings>> {
    let Location::Redis(main) = &mut stores[0].location else { return Ok(stores) };
    if let Some(prefix) = env.get("CACHE_KEY_PREFIX").filter(|_| !native.is_set("key_prefix")) {
        // Braces would change which Redis Cluster slot a key falls in.
        main.key_prefix = prefix.replace(['{', '}'], "") + "penstock";
    }
    main.tls = tls(env, main.tls.clone())?;
    if env.flag("REDIS_PERSECOND")? {
        let url = url(env, "REDIS_PERSECOND")?;
        let per_second = RedisSettings { url, password_file: None, ..(**main).clone() };
        ensure!(
            stores.iter().all(|store| store.name != PER_SECOND),
            "REDIS_PERSECOND and PENSTOCK_STORE both give the store {PER_SECOND:?}"
        );
        let location = Location::Redis(per_second.into());
        stores.push(StoreSettings { name: PER_SECOND.into(), location });
    }
    Ok(stores)
}

/// Builds a URL from the variables whose names start with `family`: `REDIS` or `REDIS_PERSECOND`.
fn url(env: &Environment, family: &str) -> Result<RedisUrl> {
    let variable = |ending: &str| format!("{family}_{ending}");
    let socket = if family == "REDIS" { "ratelimit" } else { "ratelimitpersecond" };
    let given = env.text(&variable("URL"), &format!("/var/run/nutcracker/{socket}.sock"));
    let scheme = if env.flag(&variable("TLS"))? { "rediss" } else { "redis" };
    let bare = given.replace("redis://", "");
    let mut url = match &*env.text(&variable("TYPE"), "single").to_lowercase() {
        "single" if given.starts_with('/') && scheme == "rediss" => {
            bail!("{} cannot be used with a socket", variable("TLS"))
        }
        "single" if given.starts_with('/') => format!("redis+unix://{given}"),
        "single" if given.starts_with("rediss://") => given,
        "single" => format!("{scheme}://{bare}"),
        "cluster" => format!("{scheme}+cluster://{bare}"),
        "sentinel" => {
            let (name, sentinels) = bare.split_once(',').unwrap_or_default();
            let name = utf8_percent_encode(name, NON_ALPHANUMERIC);
            format!("{scheme}+sentinel://{sentinels}/{name}")
        }
        other => bail!("{} must be single, cluster or sentinel, not {other:?}", variable("TYPE")),
    };
    if let Some(login) = env.get(&variable("AUTH")) {
        append_login(&mut url, "", &login);
    }
    if let Some(login) = env.get(&variable("SENTINEL_AUTH")).filter(|_| url.contains("+sentinel:"))
    {
        append_login(&mut url, "sentinel_", &login);
    }
    url.parse().map_err(|cause| anyhow!("{}: {cause}", variable("URL")))
}

/// Adds `PASSWORD` or `USER:PASSWORD` to the URL's query, under names that start with `prefix`.
fn append_login(url: &mut String, prefix: &str, login: &str) {
    let (user, password) = login.split_once(':').unwrap_or(("", login));
    let user = utf8_percent_encode(user, NON_ALPHANUMERIC);
    let password = utf8_percent_encode(password, NON_ALPHANUMERIC);
    let separator = if url.contains('?') { '&' } else { '?' };
    *url += &format!("{separator}{prefix}user={user}&{prefix}pass={password}");
}

/// The Go service has one set of TLS files for both its Redis servers.
fn tls(env: &Environment, native: ClientTls) -> Result<ClientTls> {
    let file = |name| env.get(name).map(Into::into);
    let identity =
        Identity::from_files(file("REDIS_TLS_CLIENT_CERT"), file("REDIS_TLS_CLIENT_KEY"));
    Ok(ClientTls {
        ca_file: native.ca_file.or(file("REDIS_TLS_CACERT")),
        identity: native.identity.or(identity),
        checks: match env.flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION")? {
            true => Checks::Issuer,
            false => Checks::Name,
        },
        ..native
    })
}
