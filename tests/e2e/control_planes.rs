//! Under Envoy Gateway, under Istio, and `serve` under a control plane.

use std::{fs, os::unix::fs::symlink, process::Command};

use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::support::{
    client::wire::ratelimit::config::ratelimit::v3::{
        RateLimitConfig,
        rate_limit_config::{Limit, Rule},
    },
    drop_in::Launch,
    envoy::Envoy,
    peers::{ControlPlane, POLICY_TYPE},
    penstock::Penstock,
    process::{eventually, free_port, output_of},
    redis::Redis,
    upstream::Upstream,
};

const HOUR: i32 = 3;
const YEAR: i32 = 6;

/// Shaped as Envoy Gateway shapes a rule for each client address.
fn pushed(unit: i32, requests_per_unit: u32) -> RateLimitConfig {
    let rule = |key: &str, value: &str, descriptors| Rule {
        key: key.into(),
        value: value.into(),
        descriptors,
        ..Rule::default()
    };
    let rate_limit = Some(Limit { unit, requests_per_unit, ..Limit::default() });
    let masked = Rule { rate_limit, ..rule("masked_remote_address", "0.0.0.0/0", vec![]) };
    RateLimitConfig {
        name: "listener".into(),
        domain: "api".into(),
        descriptors: vec![rule("route", "route", vec![masked])],
    }
}

/// RSA keys in PKCS#1, and leaves with no extended key usage.
fn make_certificates(launch: &Launch) {
    let openssl = |arguments: &str| {
        let mut openssl = Command::new("openssl");
        let output = output_of(openssl.current_dir(launch.files.path()).args(arguments.split(' ')));
        assert!(output.status.success(), "{output:?}");
    };
    let leaf = " -CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    for (name, more) in [("ca", ""), ("tls", leaf), ("gateway", leaf)] {
        openssl(&format!("genrsa -traditional -out {name}.key 2048"));
        openssl(&format!("req -x509 -key {name}.key -out {name}.crt -subj /CN={name}{more}"));
    }
    assert!(fs::read_to_string(launch.path("tls.key")).unwrap().contains("BEGIN RSA PRIVATE KEY"));
}

fn as_envoy_gateway(redis: &Redis, xds_port: u16) -> Launch {
    let mut launch =
        Launch::new(redis, "RUNTIME_WATCH_ROOT=false LOG_LEVEL=info CONFIG_TYPE=GRPC_XDS_SOTW");
    make_certificates(&launch);
    let [cert, key, ca, mapper] =
        ["tls.crt", "tls.key", "ca.crt", "conf.yaml"].map(|name| launch.path(name));
    launch.set(&format!(
        "CONFIG_GRPC_XDS_SERVER_URL=127.0.0.1:{xds_port} CONFIG_GRPC_XDS_NODE_ID=envoy-ratelimit \
         GRPC_SERVER_USE_TLS=true GRPC_SERVER_TLS_CERT={cert} GRPC_SERVER_TLS_KEY={key} GRPC_SERVER_TLS_CA_CERT={ca} \
         CONFIG_GRPC_XDS_SERVER_USE_TLS=true CONFIG_GRPC_XDS_CLIENT_TLS_CERT={cert} \
         CONFIG_GRPC_XDS_CLIENT_TLS_KEY={key} CONFIG_GRPC_XDS_SERVER_TLS_CACERT={ca} \
         FORCE_START_WITHOUT_INITIAL_CONFIG=true USE_PROMETHEUS=true PROMETHEUS_MAPPER_YAML={mapper}"
    ));
    let mapper = r#"
mappings:
  - match: 'rate_limit\.([^.]*)\.([^.]*)\.([^.]*)(\..*)?\.over_limit'
    match_type: regex
    name: ratelimit_service_rate_limit_over_limit
    labels: { domain: $1, key1: $2, key2: "${3}" }
  - { match: "ratelimit_server.*.response_time", name: "$1_ms", timer_type: histogram, buckets: [60000] }
  - { match: "ratelimit.service.rate_limit.*.*.*.near_limit", action: drop, name: dropped }
"#;
    launch.write("conf.yaml", mapper);
    launch
}

fn gateway_envoy(launch: &Launch, upstream: &Upstream) -> Envoy {
    Envoy::start_edited("envoy.yaml", launch.port("GRPC_PORT"), upstream, |config| {
        let actions = "[{ generic_key: { descriptor_key: route, descriptor_value: route } }, \
                       { masked_remote_address: { v4_prefix_mask_len: 0 } }]";
        let tls = format!(
            "    - name: penstock\n      transport_socket: {{ name: tls, typed_config: {{ \"@type\": \
             type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext, \
             common_tls_context: {{ validation_context: {{ trusted_ca: {{ filename: {} }} }} }} }} }}\n",
            launch.path("ca.crt")
        );
        let config = config
            .replace("[{ remote_address: {} }]", actions)
            .replace("    - name: penstock\n", &tls);
        config.replace("failure_mode_deny: false", "enable_x_ratelimit_headers: DRAFT_VERSION_03")
    })
}

#[test]
fn envoy_gateway_runs_it_unchanged() {
    let (redis, upstream, xds_port) = (Redis::start(), Upstream::start(), free_port());
    let server = as_envoy_gateway(&redis, xds_port).start();
    assert_eq!(server.get("PORT", "/healthcheck").status, 200);
    let read = |name| fs::read(server.launch.path(name)).unwrap();
    let tls = ServerTlsConfig::new()
        .identity(Identity::from_pem(read("gateway.crt"), read("gateway.key")));
    let tls = tls.client_ca_root(Certificate::from_pem(read("ca.crt")));
    let (plane, serving) = ControlPlane::start(xds_port, Some(tls.clone()));
    let subscription = plane.answer_to("");
    assert_eq!(
        (&*subscription.node.unwrap().id, &*subscription.type_url),
        ("envoy-ratelimit", POLICY_TYPE)
    );

    let accepted = plane.push("1", &pushed(HOUR, 3));
    assert_eq!((&*accepted.version_info, accepted.error_detail), ("1", None));
    let envoy = gateway_envoy(&server.launch, &upstream);
    let reply = eventually("Envoy is ready", || {
        Some(envoy.get("/", &[])).filter(|reply| reply.status == 200)
    });
    assert_eq!(
        (reply.header("x-ratelimit-limit"), reply.header("ratelimit-limit")),
        ("3, 3;w=3600", "")
    );
    let admitted = || (0..6).filter(|_| envoy.get("/", &[]).status == 200).count();
    plane.push("2", &pushed(YEAR, 2));
    assert_eq!(admitted(), 2);
    assert!(envoy.get("/", &[]).body.is_empty());

    let refused = plane.push("3", &pushed(0, 100));
    assert_eq!(refused.version_info, "2");
    assert!(refused.error_detail.unwrap().message.contains("needs `unit`"));
    drop(serving);
    assert_eq!(admitted(), 0);
    let (plane, _serving) = ControlPlane::start(xds_port, Some(tls));
    assert_eq!(plane.answer_to("").version_info, "");
    let counts = || redis.run::<Vec<String>>("KEYS api_*").into_iter();
    eventually("the denied calls are written", || {
        counts().find(|key| redis.run::<u64>(&format!("GET {key}")) == 13)
    });
    plane.push("2", &pushed(YEAR, 16));
    assert_eq!(admitted(), 3);

    let page = server.get("PROMETHEUS_ADDR", "/metrics").body;
    for series in [
        r#"ratelimit_service_rate_limit_over_limit{domain="api",key1="route_route",key2="masked_remote_address_0_0_0_0/0"} 14"#,
        r#"ShouldRateLimit_ms_bucket{le="60000"} 20"#,
        "ratelimit_service_config_load_error 1",
        "penstock_store_up 1",
    ] {
        assert!(page.contains(series), "{series} is not in\n{page}");
    }
    assert!(!page.contains("dropped") && !page.contains("0_0_near_limit"));
}

#[test]
fn istio_runs_it_on_a_config_map() {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    for dotfiles in ["RUNTIME_WATCH_ROOT=false", "RUNTIME_IGNOREDOTFILES=false CACHE_KEY_PREFIX=b"]
    {
        let launch = Launch::new(&redis, &format!("LOG_LEVEL=debug {dotfiles}"));
        let directory = launch.files.path().join("data/ratelimit/config");
        let publish = |launch: &Launch, limit: u32| {
            let rule = format!(
                "{{ key: api_key, rate_limit: {{ unit: year, requests_per_unit: {limit} }} }}"
            );
            let text = format!("---\ndomain: api\ndescriptors: [{rule}]\n---\nnot: read\n");
            launch.write(&format!("data/ratelimit/config/..{limit}/config.yaml"), &text);
            symlink(format!("..{limit}"), directory.join("..new")).unwrap();
            fs::rename(directory.join("..new"), directory.join("..data")).unwrap();
        };
        publish(&launch, 1);
        symlink("..data/config.yaml", directory.join("config.yaml")).unwrap();
        let server = launch.start();
        let envoy = Envoy::start("envoy.yaml", server.launch.port("GRPC_PORT"), &upstream);
        let statuses = || [(); 2].map(|()| envoy.get("/", &[("x-api-key", b"k")]).status);
        assert_eq!(statuses(), [200, 429]);

        publish(&server.launch, 3);
        fs::remove_dir_all(directory.join("..1")).unwrap();
        let listed =
            "api.api_key: unit=YEAR requests_per_unit=3, shadow_mode: false, quota_mode: false\n";
        eventually("it reloads", || {
            (server.get("DEBUG_PORT", "/rlconfig").body == listed).then_some(())
        });
        assert_eq!(statuses(), [200, 429]);
        server.launch.write("data/ratelimit/config/nested/again.txt", "domain: api");
        for message in
            ["MERGE_DOMAIN_CONFIG allows", "only the first YAML document", "arguments are ignored"]
        {
            eventually(message, || server.process.log().find(message));
        }
        assert_eq!(statuses(), [429, 429]);
    }
}

#[tokio::test]
async fn serve_is_unready_until_its_control_plane_speaks() {
    let port = free_port();
    let server = Penstock::unconfigured(&["--xds-addr", &format!("127.0.0.1:{port}")]);
    let client = server.grpc().await;
    assert_eq!((server.get("/readyz").status, server.get("/healthcheck").status), (503, 200));
    assert!(client.send(crate::support::client::request("k")).await.is_err());
    let (plane, _serving) = ControlPlane::start(port, None);
    plane.push("1", &RateLimitConfig { domain: "test".into(), ..pushed(YEAR, 2) });
    assert_eq!(client.admitted("route=route,masked_remote_address=0.0.0.0/0", 3).await, 2);
    eventually("it is ready", || (server.get("/readyz").status == 200).then_some(()));
}
