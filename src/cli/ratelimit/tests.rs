//! Tests of which setting wins in drop-in mode. They pass flags instead of setting `PENSTOCK_*` variables.

use std::{path::Path, time::Duration};

use tracing::level_filters::LevelFilter;

use super::*;
use crate::store::{Location, RedisSettings};
use crate::{
    policy::FailureAnswer,
    server::{PolicySource, Settings},
    telemetry::{LogFormat, OtlpProtocol},
};

const GO_VARIABLES: &str = "PORT=1 GRPC_PORT=2 GRPC_MAX_CONNECTION_AGE=3s SHADOW_MODE=true \
    REDIS_URL=go:4 CACHE_KEY_PREFIX={go}: LOG_LEVEL=trace LOG_FORMAT=JSON \
    GRPC_SERVER_USE_TLS=true GRPC_SERVER_TLS_CERT=go.crt GRPC_SERVER_TLS_KEY=go.key \
    GRPC_CLIENT_TLS_CACERT=go.ca GRPC_CLIENT_TLS_SAN=a,b \
    CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_URL=dns:///go:5 CONFIG_GRPC_XDS_NODE_ID=go \
    TRACING_ENABLED=true TRACING_SAMPLING_RATE=7 OTEL_EXPORTER_OTLP_HEADERS=from=go";

fn environment(variables: &str) -> Environment {
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn parse_flags(flags: &str) -> (serve::Flags, NativeFlags) {
    parse(command(), &flags.split_whitespace().collect::<Vec<_>>()).unwrap()
}

fn build(variables: &str, flags: &str) -> Result<Settings> {
    let (flags, native) = parse_flags(flags);
    settings(&environment(variables), flags, &native)
}

fn xds(settings: &Settings) -> &server::XdsSettings {
    let PolicySource::Xds(xds) = &settings.policy else { panic!("the policy is in files") };
    xds
}

fn redis_of(settings: &server::Settings, position: usize) -> &RedisSettings {
    let Location::Redis(redis) = &settings.stores[position].location else { panic!("memory") };
    redis
}

#[test]
fn the_defaults_are_the_go_services() {
    let settings = build("", "").unwrap();
    assert_eq!([&settings.http_addr, &settings.grpc_addr], [":8080", ":8081"]);
    assert_eq!(settings.lifetime.max_age, Duration::from_hours(24));
    assert_eq!(
        redis_of(&settings, 0).url.to_string(),
        "Redis at /var/run/nutcracker/ratelimit.sock"
    );
    assert_eq!(redis_of(&settings, 0).key_prefix, "penstock");
    assert!(
        settings.limiter.on_store_failure == Some(FailureAnswer::Error) && !settings.limiter.shadow
    );
    assert_eq!(settings.limiter.denial_log_rate, 0);
    assert!(settings.admin_addr.is_none() && settings.tls.is_none() && settings.otlp.is_none());
    let log = compat::log_settings(&environment(""), &parse_flags("").1).unwrap();
    assert!(log.level == LevelFilter::WARN && matches!(log.format, LogFormat::Text));
}

#[test]
fn the_go_services_variables_are_read() {
    let settings = build(GO_VARIABLES, "").unwrap();
    assert_eq!([&settings.http_addr, &settings.grpc_addr], [":1", ":2"]);
    assert_eq!(settings.lifetime.max_age, Duration::from_secs(3));
    assert!(settings.limiter.shadow);
    assert_eq!(settings.limiter.denial_log_rate, 10);
    assert_eq!(redis_of(&settings, 0).url.to_string(), "Redis at go:4");
    assert_eq!(redis_of(&settings, 0).key_prefix, "go:penstock");
    assert_eq!([&xds(&settings).address, &xds(&settings).node_id], ["go:5", "go"]);
    let tls = settings.tls.unwrap();
    assert_eq!(tls.files(), ["go.crt", "go.key", "go.ca"].map(Path::new));
    assert_eq!(tls.client_names, ["a", "b"]);
    let otlp = settings.otlp.unwrap();
    assert_eq!(otlp.endpoint.as_str(), "https://localhost:4318/v1/traces");
    assert_eq!(otlp.headers["from"], "go");
    assert_eq!(otlp.sample_ratio, 1.0);
    assert_eq!(otlp.resource, [("service.name".into(), "RateLimit".into())]);
    let log = compat::log_settings(&environment(GO_VARIABLES), &parse_flags("").1).unwrap();
    assert!(log.level == LevelFilter::DEBUG && matches!(log.format, LogFormat::Json));
}

#[test]
fn a_penstock_variable_wins_even_at_its_default_value() {
    let flags = "--http-addr=127.0.0.1:8080 --grpc-addr=own:2 --admin-addr=own:3 \
        --max-connection-age=30m --redis=redis://own:4 --key-prefix=penstock \
        --on-store-failure=open --denial-log-rate=3 --log-level=info --log-format=text \
        --tls-cert-file=own.crt --tls-key-file=own.key --tls-client-ca-file=own.ca \
        --tls-client-san=c --xds-node-id=penstock --otlp-endpoint=http://own:6 \
        --otlp-protocol=grpc --otlp-headers=from=own --otlp-ca-file=own.ca \
        --trace-sample-ratio=0 --trace-service-name=own";
    let settings = build(GO_VARIABLES, flags).unwrap();
    assert_eq!([&settings.http_addr, &settings.grpc_addr], ["127.0.0.1:8080", "own:2"]);
    assert_eq!(settings.admin_addr.as_deref(), Some("own:3"));
    assert_eq!(settings.lifetime.max_age, Duration::from_mins(30));
    assert_eq!(redis_of(&settings, 0).url.to_string(), "Redis at own:4");
    assert_eq!(redis_of(&settings, 0).key_prefix, "penstock");
    assert!(settings.limiter.on_store_failure == Some(FailureAnswer::Open));
    assert_eq!(settings.limiter.denial_log_rate, 3);
    assert_eq!([&xds(&settings).address, &xds(&settings).node_id], ["go:5", "penstock"]);
    let tls = settings.tls.unwrap();
    assert_eq!(tls.files(), ["own.crt", "own.key", "own.ca"].map(Path::new));
    assert_eq!(tls.client_names, ["c"]);
    let otlp = settings.otlp.unwrap();
    assert_eq!(otlp.endpoint.as_str(), "http://own:6/");
    assert!(otlp.protocol == OtlpProtocol::Grpc && otlp.headers["from"] == "own");
    assert_eq!(otlp.tls.ca_file.unwrap(), Path::new("own.ca"));
    assert_eq!(otlp.sample_ratio, 0.0);
    assert_eq!(otlp.resource, [("service.name".into(), "own".into())]);
    let log = compat::log_settings(&environment(GO_VARIABLES), &parse_flags(flags).1).unwrap();
    assert!(log.level == LevelFilter::INFO && matches!(log.format, LogFormat::Text));

    assert!(matches!(
        build(GO_VARIABLES, "--redis=").unwrap().stores[0].location,
        Location::Memory
    ));
    assert!(build("", "--shadow").unwrap().limiter.shadow);
    assert_eq!(xds(&build(GO_VARIABLES, "--xds-addr=own:5").unwrap()).node_id, "penstock");
    assert!(matches!(build(GO_VARIABLES, "--config=x").unwrap().policy, PolicySource::Files(_)));
}

#[test]
fn the_two_kinds_of_variable_complete_each_other() {
    let tls = build(GO_VARIABLES, "--tls-key-file=own.key").unwrap().tls.unwrap();
    assert_eq!(tls.files(), ["go.crt", "own.key", "go.ca"].map(Path::new));

    let variables = "REDIS_URL=go:1 REDIS_TLS=true REDIS_TLS_CACERT=go.ca \
        REDIS_PERSECOND=true REDIS_PERSECOND_URL=go:2";
    let settings = build(variables, "--redis-server-name=own --redis-password-file=p").unwrap();
    let redis = [redis_of(&settings, 0), redis_of(&settings, 1)];
    assert_eq!(redis[0].tls.server_name.as_deref(), Some("own"));
    assert_eq!(redis[1].tls.ca_file.as_deref(), Some(Path::new("go.ca")));
    assert!(redis[0].password_file.is_some() && redis[1].password_file.is_none());

    let settings = build(GO_VARIABLES, "--xds-server-name=own --xds-tls").unwrap();
    assert_eq!(xds(&settings).tls.as_ref().unwrap().server_name.as_deref(), Some("own"));
}

#[test]
fn an_error_names_the_variable_and_shows_no_secret() {
    let xds_tls = "CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_USE_TLS=true";
    for (variables, flags, named) in [
        ("", "--tls-cert-file=x", "PENSTOCK_TLS_KEY_FILE"),
        ("", "--tls-key-file=x", "PENSTOCK_TLS_CERT_FILE"),
        ("", "--tls-client-ca-file=x", "PENSTOCK_TLS_CERT_FILE"),
        (
            "",
            "--tls-cert-file=x --tls-key-file=x --tls-client-san=x",
            "PENSTOCK_TLS_CLIENT_CA_FILE",
        ),
        ("", "--xds-addr=x:1 --xds-cert-file=x", "PENSTOCK_XDS_KEY_FILE"),
        (xds_tls, "--xds-key-file=x", "CONFIG_GRPC_XDS_CLIENT_TLS_CERT"),
        (xds_tls, "--xds-ca-file=/nowhere", "/nowhere"),
        ("CONFIG_TYPE=GRPC_XDS_SOTW CONFIG_GRPC_XDS_SERVER_URL=", "", "CONFIG_GRPC_XDS_SERVER_URL"),
        ("GRPC_MAX_CONNECTION_AGE=9000h", "", "GRPC_MAX_CONNECTION_AGE"),
        ("REDIS_PERSECOND=true REDIS_PERSECOND_URL=:hunter2@:", "", "REDIS_PERSECOND_URL"),
        (
            "TRACING_ENABLED=true OTEL_EXPORTER_OTLP_HEADERS=hunter2",
            "",
            "OTEL_EXPORTER_OTLP_HEADERS",
        ),
        (
            "TRACING_ENABLED=true OTEL_EXPORTER_OTLP_ENDPOINT=ftp://:hunter2@x",
            "",
            "OTEL_EXPORTER_OTLP_ENDPOINT",
        ),
        ("TRACING_ENABLED=true", "--trace-sample-ratio=2", "PENSTOCK_TRACE_SAMPLE_RATIO"),
    ] {
        let error = format!("{:#}", build(variables, flags).err().expect(named));
        assert!(error.contains(named) && !error.contains("hunter2"), "{error}");
    }
}

#[test]
fn the_otlp_endpoint_is_a_base_url() {
    for (given, path) in [
        ("", "/v1/traces"),
        ("/otlp", "/otlp/v1/traces"),
        ("/otlp/", "/otlp/v1/traces"),
        ("/otlp/v1/traces", "/otlp/v1/traces"),
    ] {
        let flags = format!("--otlp-endpoint=http://own:6{given}");
        for variables in [GO_VARIABLES, ""] {
            assert_eq!(build(variables, &flags).unwrap().otlp.unwrap().endpoint.path(), path);
        }
    }
}
