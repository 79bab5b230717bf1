//! The gate: by itself, and behind real nginx, Caddy and Traefik.

use std::{cell::Cell, fs, thread};

use tempfile::NamedTempFile;

use crate::support::{
    client::{self, Reply},
    envoy::Envoy,
    gate_proxy::GateProxy,
    load::pass_seconds,
    penstock::{Penstock, command, policy},
    process::{eventually, output_of},
    redis::Redis,
    upstream::Upstream,
};

const ONCE: &str = "rate_limit: { algorithm: sliding_log, limit: 1, per: 1d }";

fn ask(server: &Penstock, path: &str, headers: &[(&str, &[u8])]) -> Reply {
    client::get(server.address("http"), path, headers)
}

#[test]
fn a_request_becomes_a_descriptor_for_each_item() {
    let server = Penstock::start(
        &format!(
            "- {{ key: last, {ONCE} }}\n- {{ key: second, {ONCE} }}\n\
             - {{ key: route, descriptors: [{{ key: account, {ONCE} }}] }}\n\
             - {{ key: tier, descriptors: [{{ key: method, descriptors: [{{ key: host, {ONCE} }}] }}] }}\n\
             keys: {{ second: {{ type: address, hops: 2 }} }}\n\
             requests:\n- {{ last: $address }}\n- {{ second: $Address }}\n\
             - {{ route: $path, account: $header.X-Account }}\n- {{ tier: free, method: $method, host: $host }}"
        ),
        &[],
    );
    // Each request has addresses, a path, a method and a host of its own, unless it names them.
    let count = Cell::new(0);
    let gate = |headers: &[(&str, &[u8])]| {
        let number = count.replace(count.get() + 1);
        let own = format!("198.51.100.{number}");
        let names =
            ["x-forwarded-for", "x-forwarded-uri", "x-forwarded-method", "x-forwarded-host"];
        let lacking = names.into_iter().filter(|name| headers.iter().all(|own| own.0 != *name));
        let all = headers.iter().copied().chain(lacking.map(|name| (name, own.as_bytes())));
        ask(&server, "/v1/gate/test", &all.collect::<Vec<_>>()).status
    };
    assert_eq!(
        gate(&[("x-forwarded-for", b"6.6.6.6, 10.0.0.1"), ("x-forwarded-for", b"10.0.0.2")]),
        200
    );
    assert_eq!(gate(&[("x-forwarded-uri", b"/a?b=c"), ("x-account", b"ada")]), 200);
    assert_eq!(gate(&[("x-forwarded-method", b"PUT"), ("x-forwarded-host", b"h")]), 200);
    for spent in
        ["last=10.0.0.2", "second=10.0.0.1", "route=/a,account=ada", "tier=free,method=PUT,host=h"]
    {
        assert!(!server.check(spent).allowed, "{spent}");
    }
    let hosts = ["H", "h:80", "h.", "H.:", "[::1]", "[::1]:80", "[::2]"];
    let visit =
        |host: &str| gate(&[("x-forwarded-method", b"PUT"), ("x-forwarded-host", host.as_bytes())]);
    assert_eq!(hosts.map(visit), [429, 429, 429, 429, 200, 429, 200]);
    let bytes = [("x-forwarded-uri", &b"/a"[..]), ("x-account", b"\xff\xfe\t\"")];
    assert_eq!([gate(&bytes), gate(&bytes), gate(&bytes[..1])], [200, 429, 200]);
}

#[test]
fn a_denial_has_the_headers_the_body_and_the_status_asked_for() {
    let redis = Redis::start();
    let server = Penstock::start(
        &format!("- {{ key: k, {ONCE} }}\nrequests: [{{ k: all }}]"),
        &["--redis", &redis.url()],
    );
    let allowed = ask(&server, "/v1/gate/t%65st", &[("grpc-timeout", b"1n")]);
    assert_eq!(
        (allowed.status, allowed.header("ratelimit-remaining"), &*allowed.body),
        (200, "0", "")
    );
    assert_eq!(
        server.metric("penstock_store_failures_total"),
        0.0,
        "a client cannot set the deadline"
    );
    for method in ["GET", "POST", "PUT", "DELETE"] {
        let denied = client::send(method, server.address("http"), "/v1/gate/test", &[], "");
        assert_eq!(
            (denied.status, denied.header("content-type")),
            (429, "application/problem+json")
        );
        assert!(denied.header("retry-after").parse::<u32>().unwrap() > 86_000);
        assert_eq!(denied.json()["violated-policies"][0], "k");
    }
    let statuses = ["deny=403", "a=b&deny=503", "deny=200"]
        .map(|query| ask(&server, &format!("/v1/gate/test?{query}"), &[]).status);
    assert_eq!(statuses, [403, 503, 400]);
}

#[test]
fn a_domain_that_is_unknown_or_has_no_requests_gets_a_404_and_is_counted() {
    let server = Penstock::start(&format!("- {{ key: k, {ONCE} }}"), &[]);
    for (domain, cause, result) in [
        ("tset", "is not in the policy", "unknown_domain"),
        ("test", "has no `requests`", "no_requests"),
    ] {
        let reply = ask(&server, &format!("/v1/gate/{domain}"), &[]);
        assert!(reply.status == 404 && reply.body.contains(cause), "{reply:?}");
        assert_eq!(
            server.metric(&format!("penstock_gate_requests_total{{result=\"{result}\"}}")),
            1.0
        );
    }
}

#[test]
fn validate_finds_what_is_wrong_with_requests() {
    let file = NamedTempFile::new().unwrap();
    for (item, passes, said) in [
        ("{ k: $header.a? }", true, "nothing settles at a gate"),
        ("{ k: $address }", true, "nothing settles at a gate"),
        ("{ priced: $address }", false, "would charge nothing"),
        ("{ priced: any }", false, "would charge nothing"),
        ("{ priced: gate }", true, "nothing settles at a gate"),
        ("{ k: $address }, { k: $header.x-user }", false, "would apply to this value too"),
        ("{ j: $address }", true, "can match no rule"),
        ("{ k: $adress }", true, "is taken as plain text"),
        ("{ k: $header.a b }", false, "must name an HTTP header"),
        ("{ k: $query. }", false, "must name a query parameter"),
        ("{ k: }", false, "needs some text"),
        ("{}", false, "1 to 32 entries"),
        ("{ k: a }, { k: a }", false, "would pay twice"),
    ] {
        let rules = format!(
            "- {{ key: k, rate_limit: {{ algorithm: concurrency, limit: 1, hold: 1m }} }}\n\
             - {{ key: priced, rate_limit: {{ algorithm: gcra, limit: 9, per: 1s, cost: {{ a: 1 }} }} }}\n\
             - {{ key: priced, value: 'g*', rate_limit: {{ algorithm: gcra, limit: 9, per: 1s, hold: 1m }} }}\n\
             requests: [{item}]"
        );
        fs::write(&file, policy(&rules)).unwrap();
        let output = output_of(command().arg("validate").arg(file.path()));
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() == passes && text.contains(said) && text.contains(":6:"),
            "{item}: {text}"
        );
    }
}

/// Every proxy and an Envoy spend one budget, which their clients try to leave by forging an address.
fn share_one_budget(starts: &[fn(&Penstock, &Upstream) -> GateProxy]) {
    let file = NamedTempFile::new().unwrap();
    let rules = "- { key: remote_address, rate_limit: { algorithm: sliding_log, limit: 30, per: 1d } }\n\
                 - { key: api_key, rate_limit: { algorithm: sliding_log, limit: 1, per: 3s } }\n\
                 requests: [{ remote_address: $address }, { api_key: '$header.x-api-key?' }]";
    fs::write(&file, policy(rules).replace("domain: test", "domain: api")).unwrap();
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let replicas = [(); 2].map(|()| Penstock::serve(file.path(), &["--redis", &redis.url()]));
    let envoy = Envoy::start("envoy.yaml", replicas[0].grpc_port(), &upstream);
    let proxies: Vec<_> = starts.iter().map(|start| start(&replicas[1], &upstream)).collect();
    let addresses: Vec<_> =
        proxies.iter().map(|proxy| &proxy.address).chain([&envoy.address]).collect();

    let statuses: Vec<_> = thread::scope(|scope| {
        let flood = |address: &str| -> Vec<_> {
            let forged = |number| {
                client::get(
                    address,
                    "/?deny=x",
                    &[("x-forwarded-for", format!("6.6.6.{number}").as_bytes())],
                )
            };
            (0..40).map(|number| forged(number).status).collect()
        };
        let floods: Vec<_> =
            addresses.iter().map(|address| scope.spawn(move || flood(address))).collect();
        floods.into_iter().flat_map(|flood| flood.join().unwrap()).collect()
    });
    let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
    assert_eq!((count(200), count(429), upstream.served()), (30, statuses.len() - 30, 30));

    for address in addresses {
        let ask = || client::get(address, "/", &[("x-api-key", address.as_bytes())]);
        let denied = eventually("the key is denied", || {
            replicas[0].manage("reset api remote_address=127.0.0.1").unwrap();
            // The other replica may deny from its cache for a second more.
            let is_by_key =
                |reply: &Reply| reply.status == 429 && reply.header("retry-after").len() == 1;
            Some(ask()).filter(is_by_key)
        });
        assert!(denied.header("ratelimit").contains("\"api_key\";r=0"), "{denied:?}");
        pass_seconds(denied.header("retry-after").parse().unwrap());
        assert_eq!(ask().status, 200, "{address}");
    }
}

#[test]
fn nginx_caddy_and_envoy_together_admit_exactly_the_limit() {
    share_one_budget(&[GateProxy::nginx, GateProxy::caddy]);
}

#[test]
#[ignore = "needs Traefik, which .ci/run installs"]
fn traefik_does_so_too() {
    share_one_budget(&[GateProxy::nginx, GateProxy::caddy, GateProxy::traefik]);
}

#[test]
fn without_penstock_nginx_allows_and_caddy_does_not() {
    let (mut server, upstream) =
        (Penstock::serve(&crate::support::project("config"), &[]), Upstream::start());
    let proxies = [GateProxy::nginx, GateProxy::caddy].map(|start| start(&server, &upstream));
    let log_in = |proxy: &GateProxy| {
        proxy.get("/login?next=/", &[("x-account", b"ada"), ("x-forwarded-uri", b"/other")]).status
    };
    assert_eq!([0, 1, 0, 1, 0].map(|at| log_in(&proxies[at])), [200, 200, 200, 429, 429]);
    // The gate refuses so many headers, which nginx must not take for an outage.
    assert_eq!(proxies.each_ref().map(GateProxy::get_with_too_many_headers), [500, 431]);
    server.stop();
    assert_eq!(proxies.each_ref().map(log_in), [200, 502]);
}
