//! The Go service's log and traces.

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::level_filters::LevelFilter;
use url::Url;

use super::{Environment, NativeFlags};
use crate::{
    telemetry::{LogFormat, LogSettings, OtlpProtocol, OtlpSettings},
    tls::ClientTls,
};

pub fn log_settings(env: &Environment, native: &NativeFlags) -> Result<LogSettings> {
    let is_json = env.text("LOG_FORMAT", "").eq_ignore_ascii_case("json");
    let format = if is_json { LogFormat::Json } else { LogFormat::Text };
    Ok(LogSettings {
        format: native.get("log_format").unwrap_or(format),
        level: native.get("log_level").unwrap_or(log_level(env)?),
    })
}

/// The Go service logs callers' values only at `debug`, so by default denials are logged only there too.
pub fn denial_log_rate(env: &Environment, native: &NativeFlags, base: u64) -> Result<u64> {
    let logs_denials = log_level(env)? == LevelFilter::DEBUG || native.is_set("denial_log_rate");
    Ok(if logs_denials { base } else { 0 })
}

fn log_level(env: &Environment) -> Result<LevelFilter> {
    Ok(match &*env.text("LOG_LEVEL", "warn").to_lowercase() {
        "panic" | "fatal" | "error" => LevelFilter::ERROR,
        "warn" | "warning" => LevelFilter::WARN,
        "info" => LevelFilter::INFO,
        "debug" | "trace" => LevelFilter::DEBUG,
        other => bail!("LOG_LEVEL cannot be {other:?}"),
    })
}

/// `base` is the exporter that the native flags name, and is kept unless `TRACING_ENABLED` is set.
pub fn otlp(
    env: &Environment,
    native: &NativeFlags,
    base: Option<OtlpSettings>,
) -> Result<Option<OtlpSettings>> {
    let mut otlp = if env.flag("TRACING_ENABLED")? { Some(exporter(env, native)?) } else { base };
    if let Some(otlp) = &mut otlp {
        for (key, variable) in [
            ("service.namespace", "TRACING_SERVICE_NAMESPACE"),
            ("service.instance.id", "TRACING_SERVICE_INSTANCE_ID"),
        ] {
            otlp.resource.extend(env.get(variable).map(|value| (key.into(), value)));
        }
    }
    Ok(otlp)
}

fn exporter(env: &Environment, native: &NativeFlags) -> Result<OtlpSettings> {
    let protocol = match &*env.text("TRACING_EXPORTER_PROTOCOL", "http") {
        "" | "http" => OtlpProtocol::Http,
        "grpc" => OtlpProtocol::Grpc,
        other => bail!("TRACING_EXPORTER_PROTOCOL must be http or grpc, not {other:?}"),
    };
    let protocol = native.get("otlp_protocol").unwrap_or(protocol);
    let is_insecure = env.flag("OTEL_EXPORTER_OTLP_INSECURE")?;
    let endpoint = match native.get("otlp_endpoint") {
        Some(url) => OtlpSettings::traces_url(url, protocol),
        None => endpoint(env, protocol, is_insecure)?,
    };

    let sample_ratio = env.parse("TRACING_SAMPLING_RATE", 1.0_f64)?.clamp(0.0, 1.0);
    let sample_ratio = native.get("trace_sample_ratio").unwrap_or(sample_ratio);
    ensure!(
        (0.0..=1.0).contains(&sample_ratio),
        "PENSTOCK_TRACE_SAMPLE_RATIO or TRACING_SAMPLING_RATE must be from 0 to 1"
    );

    let (variable, headers) = match native.get("otlp_headers") {
        Some(list) => ("PENSTOCK_OTLP_HEADERS", Some(list)),
        None => ("OTEL_EXPORTER_OTLP_HEADERS", env.get("OTEL_EXPORTER_OTLP_HEADERS")),
    };
    let headers = headers.as_deref().map(OtlpSettings::parse_headers).transpose();
    let headers = headers.map_err(|cause| anyhow!("{variable} {cause}"))?;

    let ca_file = env.get("OTEL_EXPORTER_OTLP_CERTIFICATE").map(Into::into);
    let service_name = native.get("trace_service_name").or(env.get("TRACING_SERVICE_NAME"));
    Ok(OtlpSettings {
        endpoint,
        protocol,
        headers: headers.unwrap_or_default(),
        tls: ClientTls { ca_file: native.get("otlp_ca_file").or(ca_file), ..ClientTls::default() },
        resource: vec![("service.name".into(), service_name.unwrap_or("RateLimit".into()))],
        sample_ratio,
    })
}

fn endpoint(env: &Environment, protocol: OtlpProtocol, is_insecure: bool) -> Result<Url> {
    const OF_TRACES: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
    const OF_ALL_SIGNALS: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
    let (port, path) = match protocol {
        OtlpProtocol::Http => (4318, "/v1/traces"),
        OtlpProtocol::Grpc => (4317, ""),
    };
    let (variable, mut url) = match env.get(OF_TRACES) {
        Some(url) => (OF_TRACES, url),
        None => {
            let base = env.get(OF_ALL_SIGNALS).unwrap_or(format!("localhost:{port}"));
            (OF_ALL_SIGNALS, base.trim_end_matches('/').to_owned() + path)
        }
    };
    if !url.contains("://") {
        url.insert_str(0, if is_insecure { "http://" } else { "https://" });
    }
    let url = Url::parse(&url).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.with_context(|| format!("{variable} must be an http:// or https:// URL"))
}
