//! The same callers, each as a real Envoy with mutual TLS.

use serde_json::{Value as Json, json};

use super::{
    BY_CERTIFICATE, BY_TOKEN, CALLERS, DOMAINS, FOR_ANYONE, ORDERS, REFUSED_CERTIFICATES, Stage,
    is_permitted,
};
use crate::support::{
    certificates::{Authority, Issued},
    envoy::Envoy,
    process::{NEVER, free_port},
    upstream::Upstream,
};

const USES: [&str; 4] = ["check", "refund", "check set_limit", "settle"];

fn typed(name: &str, mut fields: Json) -> Json {
    fields["@type"] = format!("type.googleapis.com/envoy.extensions.{name}").into();
    fields
}

fn socket(port: u16) -> Json {
    json!({ "socket_address": { "address": "127.0.0.1", "port_value": port } })
}

fn cluster(name: &str, port: u16) -> Json {
    let endpoints = json!([{ "lb_endpoints": [{ "endpoint": { "address": socket(port) } }] }]);
    json!({ "name": name, "connect_timeout": never(), "load_assignment": { "cluster_name": name, "endpoints": endpoints } })
}

fn never() -> String {
    format!("{}s", NEVER.as_secs())
}

fn path_of(domain: &str, needs: &str) -> String {
    format!("/{domain}/{}", needs.replace(' ', "-"))
}

fn route(domain: &str, needs: &str) -> Json {
    let plain = json!([{ "generic_key": { "descriptor_key": "k", "descriptor_value": "1" } }]);
    let mut route = json!({
        "match": { "path": path_of(domain, needs) },
        "route": { "cluster": "service", "timeout": never() },
    });
    let mut own = json!({ "domain": domain });
    match needs {
        "refund" => {
            own["rate_limits"] = json!([{ "actions": plain, "hits_addend": { "number": 1, "is_negative_hits": true } }])
        }
        "settle" => {
            own["rate_limits"] = json!([{ "actions": [{ "request_headers": { "header_name": "x-id", "descriptor_key": "penstock.settle" } }] }])
        }
        "check" => own["rate_limits"] = json!([{ "actions": plain }]),
        _ => {
            let limit = json!({ "dynamic_metadata": { "metadata_key": { "key": "test", "path": [{ "key": "limit" }] } } });
            route["route"]["rate_limits"] = json!([{ "actions": plain, "limit": limit }]);
        }
    }
    route["typed_per_filter_config"] =
        json!({ "limit": typed("filters.http.ratelimit.v3.RateLimitPerRoute", own) });
    route
}

/// It answers 500 if its call to Penstock fails.
fn start(stage: &Stage, upstream: &Upstream, certificate: &Issued, token: Option<&str>) -> Envoy {
    let routes: Vec<_> =
        DOMAINS.iter().flat_map(|domain| USES.map(|needs| route(domain, needs))).collect();
    let headers =
        token.map(|token| json!({ "key": "authorization", "value": format!("Bearer {token}") }));
    let service = json!({ "envoy_grpc": { "cluster_name": "penstock" }, "initial_metadata": Vec::from_iter(headers) });
    let limit = json!({ "limit": { "requests_per_unit": 1000, "unit": "DAY" } });
    let filters = json!([
        { "name": "metadata", "typed_config": typed("filters.http.set_metadata.v3.Config", json!({ "metadata": [{ "metadata_namespace": "test", "value": limit }] })) },
        { "name": "limit", "typed_config": typed("filters.http.ratelimit.v3.RateLimit", json!({
            "domain": "none", "timeout": never(), "failure_mode_deny": true,
            "rate_limit_service": { "transport_api_version": "V3", "grpc_service": service },
        })) },
        { "name": "router", "typed_config": typed("filters.http.router.v3.Router", json!({})) },
    ]);
    let manager = typed(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        json!({
            "stat_prefix": "ingress",
            "route_config": { "virtual_hosts": [{ "name": "all", "domains": ["*"], "routes": routes }] },
            "http_filters": filters,
        }),
    );
    let mut penstock = cluster("penstock", stage.server.grpc_port());
    penstock["typed_extension_protocol_options"] = json!({
        "envoy.extensions.upstreams.http.v3.HttpProtocolOptions":
            typed("upstreams.http.v3.HttpProtocolOptions", json!({ "explicit_http_config": { "http2_protocol_options": {} } })),
    });
    let tls = json!({ "common_tls_context": {
        "tls_certificates": [{ "certificate_chain": { "filename": certificate.cert }, "private_key": { "filename": certificate.key } }],
        "validation_context": { "trusted_ca": { "filename": stage.ca } },
    } });
    penstock["transport_socket"] = json!({ "name": "tls", "typed_config": typed("transport_sockets.tls.v3.UpstreamTlsContext", tls) });
    let port = free_port();
    let listener = json!({ "address": socket(port), "filter_chains": [{ "filters": [{ "name": "http", "typed_config": manager }] }] });
    let resources = json!({ "listeners": [listener], "clusters": [penstock, cluster("service", upstream.port)] });
    Envoy::run(&format!("static_resources: {resources}"), port)
}

#[test]
fn each_envoy_gets_the_rights_of_its_certificate_and_token() {
    let mut stage = Stage::set(&["grpc"], &[BY_CERTIFICATE, BY_TOKEN, FOR_ANYONE].concat());
    let (upstream, mut refusals) = (Upstream::start(), 0);
    for (name, token) in CALLERS {
        let envoy = start(&stage, &upstream, &stage.authority.issue(name), token);
        for (domain, needs) in DOMAINS.iter().flat_map(|domain| USES.map(|needs| (domain, needs))) {
            let (id, permitted) =
                (stage.reserve(domain), is_permitted(Some(name), token, domain, needs));
            let status = envoy.get(&path_of(domain, needs), &[("x-id", id.as_bytes())]).status;
            let case = format!("{name} with {token:?}, to {needs} in {domain}");
            assert_eq!(status, if permitted { 200 } else { 500 }, "{case}");
            assert_eq!(stage.is_open(&id), !(permitted && needs == "settle"), "{case}");
            refusals += usize::from(!permitted);
        }
    }
    stage.assert_refusals(refusals);

    let other_ca = Authority::new();
    let envoy = start(&stage, &upstream, &other_ca.issue(ORDERS), Some("gateway-token"));
    assert_eq!(envoy.get(&path_of("public", "check"), &[]).status, 500);
    stage.server.await_metric(REFUSED_CERTIFICATES, 1.0);

    // Envoy stops limiting just the same when it is the one that refuses.
    stage.ca = other_ca.cert();
    let envoy = start(&stage, &upstream, &stage.authority.issue(ORDERS), None);
    assert_eq!(envoy.get(&path_of("public", "check"), &[]).status, 500);
    stage.server.await_metric(r#"penstock_refused_total{cause="handshake"}"#, 1.0);
}
