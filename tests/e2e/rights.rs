//! Each kind of caller tries every route and RPC, and gets exactly the rights in the callers file.

mod admin;
mod envoy;
mod files;
mod listeners;

use std::{collections::BTreeSet, fs};

use regex::Regex;
use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use crate::{
    openapi::{METHODS, description},
    support::{
        certificates::{Authority, Issued},
        client::{
            Entry, RateLimitRequest, check_body, request,
            wire::{
                envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::RateLimitOverride,
                penstock::v1,
            },
        },
        credentials::Credentials,
        penstock::Penstock,
        project,
    },
};

const DOMAINS: [&str; 3] = ["orders", "payroll", "public"];
const ALL_RIGHTS: &str = "check settle refund set_limit";
const REFUSED_CALLS: &str = r#"penstock_refused_total{cause="permission"}"#;
const REFUSED_CERTIFICATES: &str = r#"penstock_refused_total{cause="certificate"}"#;

const BY_CERTIFICATE: &str = r#"
- { san: "spiffe://mesh/ns/orders/*", domains: [orders], may: [check, settle] }
- { san: auditor.test, domains: ["pay*"], may: [refund] }
"#;
const BY_TOKEN: &str = r#"
- { token_file: gateway, domains: ["*"], may: [check, settle, refund, set_limit] }
- { token_file: pricing, domains: [payroll], may: [check, set_limit] }
"#;
const FOR_ANYONE: &str = "- { anyone: true, domains: [public], may: [check] }\n";

const ORDERS: &str = "spiffe://mesh/ns/orders/sa/web";
const STRANGER: &str = "spiffe://mesh/ns/orders-test/sa/web";

/// The name in a caller's certificate, and its token.
const CALLERS: [(&str, Option<&str>); 6] = [
    (ORDERS, None),
    (ORDERS, Some("pricing-token")),
    ("auditor.test", None),
    (STRANGER, None),
    (STRANGER, Some("gateway-token")),
    (STRANGER, Some("gateway-toke")),
];

/// What the file gives, worked out by hand. `name` is `None` on a listener that sees no certificate.
fn is_permitted(name: Option<&str>, token: Option<&str>, domain: &str, needs: &str) -> bool {
    let of_name = match (name, domain) {
        (Some(ORDERS), "orders") => "check settle",
        (Some("auditor.test"), "payroll") => "refund",
        _ => "",
    };
    let of_token = match (token, domain) {
        (Some("gateway-token"), _) => ALL_RIGHTS,
        (Some("pricing-token"), "payroll") => "check set_limit",
        _ => "",
    };
    let of_anyone = if domain == "public" { "check" } else { "" };
    let has = |right| [of_name, of_token, of_anyone].iter().any(|rights| rights.contains(right));
    needs.split_whitespace().all(has)
}

/// Each way to use a route or an RPC, by the rights that it needs.
fn uses_of(route: &str) -> &'static [&'static str] {
    match route.rsplit('/').next().unwrap() {
        "ShouldRateLimit" | "json" => {
            &["check", "refund", "check refund", "check set_limit", "settle"]
        }
        "Check" | "check" => &["check", "refund", "check refund"],
        "Settle" | "settle" | "Renew" | "renew" => &["settle"],
        "{domain}" => &["check"],
        "metrics" | "healthcheck" | "readyz" => &[""],
        _ => panic!("{route} is new: give it a right, in the server and here"),
    }
}

/// The routes of the HTTP listener. Another test holds their description to the source.
fn http_routes() -> Vec<String> {
    let description = description();
    let paths = description["paths"].as_object().unwrap().iter();
    let routes = paths.filter(|(_, item)| item["servers"].is_null()).flat_map(|(path, item)| {
        let methods = METHODS.into_iter().filter(|method| !item[method].is_null());
        methods.map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    routes.collect()
}

fn rpcs() -> Vec<String> {
    let served: BTreeSet<_> = Regex::new(r"with_service_name\((.*)\)")
        .unwrap()
        .captures_iter(&fs::read_to_string(project("src/api/grpc.rs")).unwrap())
        .map(|found| found[1].to_owned())
        .collect();
    assert_eq!(served.len(), 3, "a service beside these two and health is new: {served:?}");
    let method = Regex::new(r"rpc (\w+)\(").unwrap();
    let of_service = |(service, file)| {
        let proto = fs::read_to_string(project("proto").join(file)).unwrap();
        method.captures_iter(&proto).map(|found| format!("/{service}/{}", &found[1])).collect()
    };
    let services = [
        ("envoy.service.ratelimit.v3.RateLimitService", "envoy/service/ratelimit/v3/rls.proto"),
        ("penstock.v1.Limiter", "penstock/v1/limiter.proto"),
    ];
    services.into_iter().flat_map::<Vec<_>, _>(of_service).collect()
}

struct Stage {
    server: Penstock,
    authority: Authority,
    ca: String,
    files: TempDir,
    /// Which listeners use TLS.
    secured: &'static [&'static str],
}

impl Stage {
    fn set(secured: &'static [&'static str], callers: &str) -> Self {
        let (files, authority) = (TempDir::new().unwrap(), Authority::new());
        let policy = DOMAINS.map(|domain| {
            format!(
                "domain: {domain}\nrequests: [{{ k: gate }}]\ndescriptors:\n\
                 - {{ key: k, rate_limit: {{ algorithm: fixed_window, limit: 1000000, per: 365d }} }}\n\
                 - {{ key: held, rate_limit: {{ algorithm: concurrency, limit: 1000000, hold: 1h }} }}\n"
            )
        });
        let path = |name| files.path().join(name);
        fs::write(path("policy"), policy.join("---\n")).unwrap();
        fs::write(path("gateway"), "gateway-token\n").unwrap();
        fs::write(path("pricing"), "\u{feff}old-token\r\npricing-token\r\n").unwrap();
        fs::write(path("callers.yaml"), callers).unwrap();
        let (own, ca) = (authority.issue("127.0.0.1"), authority.cert());
        let mut flags = vec![format!("--callers-file={}", path("callers.yaml").display())];
        for listener in secured {
            match *listener {
                "grpc" => flags.extend(tls_flags(&own, &ca)),
                other => flags.push(format!("--{other}-tls")),
            }
        }
        let flags: Vec<_> = flags.iter().map(String::as_str).collect();
        Self { server: Penstock::serve(&path("policy"), &flags), authority, ca, files, secured }
    }

    fn credentials<'a>(
        &'a self,
        listener: &str,
        certificate: &'a Issued,
        token: Option<&'a str>,
    ) -> Credentials<'a> {
        let ca = self.secured.contains(&listener).then_some(&*self.ca);
        Credentials { ca, certificate: Some(certificate), token }
    }

    /// The body of the response to a caller that may do everything.
    fn as_gateway(&self, route: &str, body: &str) -> String {
        let certificate = self.authority.issue(STRANGER);
        let gateway = self.credentials("http", &certificate, Some("gateway-token"));
        let (status, response) = gateway.send(self.server.address("http"), route, body).unwrap();
        assert_eq!(status, 200, "{response}");
        response.split_once("\r\n\r\n").unwrap().1.to_owned()
    }

    fn reserve(&self, domain: &str) -> String {
        let answer = self.as_gateway("POST /v1/check", &check_body(domain, "held=1").to_string());
        let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
        answer["reservation"].as_str().unwrap().to_owned()
    }

    fn is_open(&self, reservation: &str) -> bool {
        let body = json!({ "reservation": reservation }).to_string();
        self.as_gateway("POST /v1/renew", &body).contains("true")
    }

    #[track_caller]
    fn assert_refusals(&self, count: usize) {
        let page = self.as_gateway("GET /metrics", "");
        assert!(page.contains(&format!("{REFUSED_CALLS} {count}\n")), "{count}: {page}");
    }
}

fn tls_flags(own: &Issued, ca: &str) -> [String; 3] {
    [
        format!("--tls-cert-file={}", own.cert),
        format!("--tls-key-file={}", own.key),
        format!("--tls-client-ca-file={ca}"),
    ]
}

/// A call in `domain` that needs just these rights. A settle names another domain, which must not count.
fn call_needing(needs: &str, domain: &str, reservation: &str) -> RateLimitRequest {
    let mut call = match needs {
        "refund" => request("k=1*-1"),
        "check refund" => request("k=1 k=2*-1"),
        "settle" => request(&format!("penstock.settle={reservation}")),
        _ => request("k=1"),
    };
    if needs.contains("set_limit") {
        call.descriptors[0].limit =
            Some(RateLimitOverride { requests_per_unit: 1000, unit: 4, ..Default::default() });
    }
    RateLimitRequest { domain: if needs == "settle" { "public" } else { domain }.into(), ..call }
}

fn json_of(route: &str, call: &RateLimitRequest, reservation: &str) -> String {
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let descriptors = call.descriptors.iter().map(|descriptor| {
        let Entry { key, value } = &descriptor.entries[0];
        let entries = json!([{ "key": text(key), "value": text(value) }]);
        let (cost, refund) = (descriptor.hits_addend, descriptor.is_negative_hits);
        let limit = descriptor.limit.map(|own| json!({ "requestsPerUnit": own.requests_per_unit, "unit": own.unit }));
        match route {
            "POST /json" => json!({ "entries": entries, "hitsAddend": cost, "isNegativeHits": refund, "limit": limit }),
            _ => json!({ "entries": entries, "cost": cost, "refund": refund }),
        }
    });
    match route {
        "POST /json" | "POST /v1/check" => {
            json!({ "domain": text(call.domain.as_ref()), "descriptors": descriptors.collect::<Vec<_>>() }).to_string()
        }
        "POST /v1/settle" | "POST /v1/renew" => json!({ "reservation": reservation }).to_string(),
        _ => String::new(),
    }
}

async fn code_of(
    caller: Credentials<'_>,
    address: &str,
    rpc: &str,
    call: RateLimitRequest,
    reservation: &str,
) -> Code {
    let reservation = reservation.to_owned();
    match rpc.rsplit('/').next().unwrap() {
        "ShouldRateLimit" => caller.call(address, rpc, call).await,
        "Check" => {
            let entry = |Entry { key, value }| v1::Entry { key, value };
            let descriptors = call.descriptors.into_iter().map(|descriptor| v1::Descriptor {
                entries: descriptor.entries.into_iter().map(entry).collect(),
                cost: descriptor.hits_addend,
                refund: descriptor.is_negative_hits,
            });
            let (domain, descriptors) = (call.domain, descriptors.collect());
            caller
                .call(address, rpc, v1::CheckRequest { domain, descriptors, ..Default::default() })
                .await
        }
        "Settle" => {
            caller.call(address, rpc, v1::SettleRequest { reservation, ..Default::default() }).await
        }
        _ => caller.call(address, rpc, v1::RenewRequest { reservation }).await,
    }
}

async fn every_caller_tries_everything(secured: &'static [&'static str]) {
    let by_certificate = if secured.is_empty() { "" } else { BY_CERTIFICATE };
    let stage = Stage::set(secured, &[by_certificate, BY_TOKEN, FOR_ANYONE].concat());
    let routes = [http_routes(), rpcs()].concat();
    assert!(routes.len() >= 16, "{routes:?}");
    let mut refusals = 0;
    for (name, token) in CALLERS {
        let certificate = stage.authority.issue(name);
        for (route, domain) in routes.iter().flat_map(|route| DOMAINS.map(|own| (route, own))) {
            let listener = if route.starts_with('/') { "grpc" } else { "http" };
            let caller = stage.credentials(listener, &certificate, token);
            let address = stage.server.address(listener);
            for &needs in uses_of(route) {
                let case = format!("{name} with {token:?}: {route}, to {needs} in {domain}");
                let permitted = is_permitted(caller.ca.and(Some(name)), token, domain, needs);
                let id = if needs == "settle" { stage.reserve(domain) } else { String::new() };
                let call = call_needing(needs, domain, &id);
                if listener == "grpc" {
                    let expected = if permitted { Code::Ok } else { Code::PermissionDenied };
                    assert_eq!(
                        code_of(caller, address, route, call, &id).await,
                        expected,
                        "{case}"
                    );
                } else {
                    let target = route.replace("{domain}", domain);
                    let (status, response) =
                        caller.send(address, &target, &json_of(route, &call, &id)).unwrap();
                    assert_eq!(status, if permitted { 200 } else { 403 }, "{case}: {response}");
                }
                if needs == "settle" {
                    let closes = permitted && !route.to_lowercase().ends_with("renew");
                    assert_eq!(stage.is_open(&id), !closes, "{case}");
                }
                refusals += usize::from(!permitted);
            }
        }
    }
    stage.assert_refusals(refusals);
    assert!(!stage.server.logged("a call is refused").is_empty());
    assert!(!stage.server.process.log().contains("-toke"));
}

#[tokio::test]
async fn with_mutual_tls_on_both_listeners() {
    every_caller_tries_everything(&["grpc", "http"]).await;
}

#[tokio::test]
async fn with_mutual_tls_beside_plain_http() {
    every_caller_tries_everything(&["grpc"]).await;
}

#[tokio::test]
async fn with_tokens_alone() {
    every_caller_tries_everything(&[]).await;
}

#[tokio::test]
async fn a_caller_with_no_rights_reaches_only_health_and_metrics() {
    let stage = Stage::set(&[], BY_TOKEN);
    let (nobody, server) = (Credentials::default(), &stage.server);
    for route in http_routes() {
        let (status, _) =
            nobody.send(server.address("http"), &route.replace("{domain}", "public"), "").unwrap();
        assert_eq!(status, if uses_of(&route) == [""] { 200 } else { 403 }, "{route}");
    }
    for rpc in rpcs() {
        assert_eq!(nobody.call(server.address("grpc"), &rpc, ()).await, Code::PermissionDenied);
    }
    let health = nobody.call(server.address("grpc"), "/grpc.health.v1.Health/Check", ());
    assert_eq!(health.await, Code::Ok);
    assert_eq!(server.metric("penstock_decisions_total"), 0.0);
}
