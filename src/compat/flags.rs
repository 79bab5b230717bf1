//! The Go service's variables, as the flags of `serve` that mean the same.

use anyhow::{Result, anyhow, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::Environment;
use crate::{
    store::RedisUrl,
    tls::{ClientTls, Identity},
};

struct Flags<'e> {
    env: &'e Environment,
    list: Vec<String>,
}

impl Flags<'_> {
    /// Unless the flag's own variable is set, which wins.
    fn add(&mut self, flag: &str, value: impl Into<Option<String>>) {
        let own = format!("PENSTOCK_{}", flag.to_uppercase().replace('-', "_"));
        if let Some(value) = value.into().filter(|_| !self.env.has(&own)) {
            self.list.push(if value.is_empty() {
                format!("--{flag}")
            } else {
                format!("--{flag}={value}")
            });
        }
    }

    fn copy(&mut self, pairs: &[(&str, &str)]) {
        pairs.iter().for_each(|(flag, variable)| self.add(flag, self.env.get(variable)));
    }
}

pub fn native_flags(env: &Environment) -> Result<Vec<String>> {
    let mut flags = Flags { env, list: Vec::new() };
    if !["", "redis"].contains(&&*env.text("BACKEND_TYPE", "")) {
        bail!("BACKEND_TYPE must be redis: Penstock keeps budgets nowhere else");
    }
    if !env.has("PENSTOCK_REDIS") {
        flags.add("redis", redis_url(env, "REDIS")?);
    }
    flags.add("on-store-failure", "error".to_owned());
    flags.add(
        "key-prefix",
        env.get("CACHE_KEY_PREFIX").map(|own| own.replace(['{', '}'], "") + "penstock"),
    );
    flags.add("shadow", env.flag("SHADOW_MODE")?.then(String::new));
    add_listeners(&mut flags)?;
    add_policy_source(&mut flags)?;
    add_telemetry(&mut flags)?;
    Ok(flags.list)
}

fn add_listeners(flags: &mut Flags) -> Result<()> {
    let env = flags.env;
    flags.add("http-addr", env.address(("HOST", "0.0.0.0"), ("PORT", 8080))?);
    let tcp = || env.address(("GRPC_HOST", "0.0.0.0"), ("GRPC_PORT", 8081));
    flags
        .add("grpc-addr", env.get("GRPC_UDS").map_or_else(tcp, |path| Ok(format!("unix:{path}")))?);
    let age = env.duration("GRPC_MAX_CONNECTION_AGE")?;
    flags.add(
        "max-connection-age",
        age.map_or("24h".into(), |age| format!("{}ms", age.as_millis())),
    );
    if env.flag("GRPC_SERVER_USE_TLS")? {
        if env.get("GRPC_SERVER_TLS_CERT").and(env.get("GRPC_SERVER_TLS_KEY")).is_none() {
            bail!("GRPC_SERVER_USE_TLS needs GRPC_SERVER_TLS_CERT and GRPC_SERVER_TLS_KEY");
        }
        if env.get("GRPC_CLIENT_TLS_SAN").is_some() && env.get("GRPC_CLIENT_TLS_CACERT").is_none() {
            bail!("GRPC_CLIENT_TLS_SAN needs GRPC_CLIENT_TLS_CACERT");
        }
        flags.copy(&[
            ("tls-cert-file", "GRPC_SERVER_TLS_CERT"),
            ("tls-key-file", "GRPC_SERVER_TLS_KEY"),
            ("tls-client-ca-file", "GRPC_CLIENT_TLS_CACERT"),
            ("tls-client-san", "GRPC_CLIENT_TLS_SAN"),
        ]);
    }
    Ok(())
}

fn add_policy_source(flags: &mut Flags) -> Result<()> {
    let env = flags.env;
    match &*env.text("CONFIG_TYPE", "FILE") {
        _ if env.has("PENSTOCK_CONFIG") || env.has("PENSTOCK_XDS_ADDR") => {}
        // `adapt` says which files.
        "FILE" => flags.add("config", "runtime".to_owned()),
        "GRPC_XDS_SOTW" => {
            let address = env.text("CONFIG_GRPC_XDS_SERVER_URL", "localhost:18000");
            flags
                .add("xds-addr", address.trim_start_matches("dns:///").replace("unix://", "unix:"));
            flags
                .add("xds-node-id", env.get("CONFIG_GRPC_XDS_NODE_ID").unwrap_or("default".into()));
            if env.flag("CONFIG_GRPC_XDS_SERVER_USE_TLS")? {
                flags.add("xds-tls", String::new());
                flags.copy(&[
                    ("xds-ca-file", "CONFIG_GRPC_XDS_SERVER_TLS_CACERT"),
                    ("xds-cert-file", "CONFIG_GRPC_XDS_CLIENT_TLS_CERT"),
                    ("xds-key-file", "CONFIG_GRPC_XDS_CLIENT_TLS_KEY"),
                    ("xds-server-name", "CONFIG_GRPC_XDS_SERVER_TLS_SAN"),
                ]);
            }
        }
        other => bail!("CONFIG_TYPE must be FILE or GRPC_XDS_SOTW, not {other:?}"),
    }
    Ok(())
}

fn add_telemetry(flags: &mut Flags) -> Result<()> {
    let env = flags.env;
    let level = match &*env.text("LOG_LEVEL", "warn").to_lowercase() {
        "panic" | "fatal" | "error" => "error",
        "warn" | "warning" => "warn",
        "info" => "info",
        "debug" | "trace" => "debug",
        other => bail!("LOG_LEVEL cannot be {other:?}"),
    };
    flags.add("log-level", level.to_owned());
    flags.add(
        "log-format",
        env.get("LOG_FORMAT").filter(|format| format.eq_ignore_ascii_case("json")),
    );
    // The Go service logs no caller's values short of `debug`.
    flags.add("denial-log-rate", (level != "debug").then(|| "0".to_owned()));
    if env.flag("TRACING_ENABLED")? {
        let (protocol, port) = match &*env.text("TRACING_EXPORTER_PROTOCOL", "http") {
            "" | "http" => ("http", 4318),
            "grpc" => ("grpc", 4317),
            other => bail!("TRACING_EXPORTER_PROTOCOL must be http or grpc, not {other:?}"),
        };
        let scheme = if env.flag("OTEL_EXPORTER_OTLP_INSECURE")? { "http" } else { "https" };
        let path = if protocol == "http" { "/v1/traces" } else { "" };
        let base = env.get("OTEL_EXPORTER_OTLP_ENDPOINT").unwrap_or(format!("localhost:{port}"));
        let url = env
            .get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
            .unwrap_or(base.trim_end_matches('/').to_owned() + path);
        flags.add(
            "otlp-endpoint",
            if url.contains("://") { url } else { format!("{scheme}://{url}") },
        );
        flags.add("otlp-protocol", protocol.to_owned());
        flags.add("trace-service-name", env.text("TRACING_SERVICE_NAME", "RateLimit"));
        flags.add(
            "trace-sample-ratio",
            env.parse("TRACING_SAMPLING_RATE", 1.0_f64)?.clamp(0.0, 1.0).to_string(),
        );
        flags.copy(&[
            ("otlp-headers", "OTEL_EXPORTER_OTLP_HEADERS"),
            ("otlp-ca-file", "OTEL_EXPORTER_OTLP_CERTIFICATE"),
        ]);
    }
    Ok(())
}

/// `family` is `REDIS` or `REDIS_PERSECOND`.
pub fn redis_url(env: &Environment, family: &str) -> Result<String> {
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
            format!(
                "{scheme}+sentinel://{sentinels}/{}",
                utf8_percent_encode(name, NON_ALPHANUMERIC)
            )
        }
        other => bail!("{} must be single, cluster or sentinel, not {other:?}", variable("TYPE")),
    };
    for (ending, start) in [("AUTH", ""), ("SENTINEL_AUTH", "sentinel_")] {
        let Some(login) =
            env.get(&variable(ending)).filter(|_| start.is_empty() || url.contains("+sentinel:"))
        else {
            continue;
        };
        let (user, password) = login.split_once(':').unwrap_or(("", &login));
        let [user, password] =
            [user, password].map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
        url += &format!(
            "{}{start}user={user}&{start}pass={password}",
            if url.contains('?') { '&' } else { '?' }
        );
    }
    url.parse::<RedisUrl>().map_err(|cause| anyhow!("{}: {cause}", variable("URL")))?;
    Ok(url)
}

/// The Go service has one set of TLS files for both its Redis servers.
pub fn redis_tls(env: &Environment, native: ClientTls) -> Result<ClientTls> {
    let file = |name| env.get(name).map(Into::into);
    Ok(ClientTls {
        ca_file: native.ca_file.or(file("REDIS_TLS_CACERT")),
        identity: native
            .identity
            .or(Identity::from_files(file("REDIS_TLS_CLIENT_CERT"), file("REDIS_TLS_CLIENT_KEY"))),
        any_name: env.flag("REDIS_TLS_SKIP_HOSTNAME_VERIFICATION")?,
        ..native
    })
}
