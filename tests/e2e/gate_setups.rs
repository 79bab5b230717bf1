//! The gate in the set-ups that people have: behind a balancer, under ingress-nginx, and beside static files.

use std::{
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    thread,
};

use serde::Deserialize;
use serde_json::Value as Json;
use socket2::{Domain, Socket, Type};
use tempfile::{NamedTempFile, TempDir};

use crate::{
    gate_defaults::raw_status,
    support::{
        client,
        envoy::Envoy,
        gate_proxy::GateProxy,
        penstock::Penstock,
        process::{PATIENCE, now},
        project,
        upstream::Upstream,
    },
};

/// One budget of 2 for each address, method, host and path.
const PER_REQUEST: &str = "
requests: [{ ip: $address, method: $method, host: $host, route: $path }]
descriptors:
  - key: ip
    descriptors: [{ key: method, descriptors: [{ key: host, descriptors: [{ key: route,
      rate_limit: { algorithm: sliding_log, limit: 2, per: 1d } }] }] }]";

const FORGERIES: [&str; 8] = [
    "x-forwarded-for: 6.6.6.6",
    "x-real-ip: 6.6.6.6",
    "x-forwarded-uri: /other",
    "x-forwarded-method: PUT",
    "x-forwarded-host: other",
    "x-original-url: http://other/other\r\nx-original-method: PUT",
    "x-original-method: PUT\r\nx-sent-from: nginx-ingress-controller\r\nx-forwarded-uri: /other",
    "connection: x-forwarded-for, x-forwarded-uri",
];

fn serve(policy: &str) -> (Penstock, Upstream, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, format!("domain: api\n{policy}")).unwrap();
    (Penstock::serve(file.path(), &[]), Upstream::start(), file)
}

/// Sends a request line and headers from the address 127.0.0.`client`, and returns the status.
fn send_from(client: u8, address: &str, head: &str) -> u16 {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, client], 0)).into()).unwrap();
    socket.connect(&address.parse::<SocketAddr>().unwrap().into()).unwrap();
    let (mut stream, mut start) = (TcpStream::from(socket), [0; "HTTP/1.1 200".len()]);
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{}\r\n\r\n", head.trim_end()).as_bytes()).unwrap();
    stream.read_exact(&mut start).unwrap();
    str::from_utf8(&start["HTTP/1.1 ".len()..]).unwrap().parse().unwrap()
}

fn assert_each_client_has_its_own_budget(address: &str, upstream: &Upstream, denied: u16) {
    let get = |client, more: &str| {
        send_from(client, address, &format!("GET /login HTTP/1.1\r\nhost: site\r\n{more}"))
    };
    assert_eq!(
        [2, 2, 2, 3, 3, 3].map(|client| get(client, "")),
        [200, 200, denied, 200, 200, denied]
    );
    for forgery in FORGERIES {
        // The gate answers 400 when it cannot tell which headers are the proxy's, and nginx makes that a 500.
        let status = get(2, forgery);
        assert!([denied, 400, 500].contains(&status), "{forgery}: {status}");
    }
    for head in ["GET /login?a HTTP/1.1\r\nhost: SITE.:80", "GET /login HTTP/1.1\r\nhost: site:80?"]
    {
        assert_ne!(send_from(2, address, head), 200, "{head}");
    }
    assert_eq!(upstream.served(), 4);
    let to_host = |host| {
        send_from(2, address, &format!("GET /login HTTP/1.1\r\nhost: [2001:db8::{host}]:80"))
    };
    assert_eq!([1, 1, 1, 2].map(to_host), [200, 200, denied, 200]);
    // Nobody has been charged for a forged request.
    assert_eq!(send_from(2, address, "GET /other HTTP/1.1\r\nhost: site"), 200);
    assert_eq!(
        send_from(4, address, "GET /login HTTP/1.1\r\nhost: site\r\nx-original-url: /a"),
        200
    );
}

/// An nginx whose only server has these lines.
fn plain_nginx(server: &Penstock, upstream: &Upstream, lines: &str) -> GateProxy {
    GateProxy::nginx_edited(server, upstream, &|config| {
        let (start, _) = config.split_once("  server {").unwrap();
        format!("{start} server {{ listen 127.0.0.1:10001; {lines} }} }}")
    })
}

fn assert_works_behind_a_balancer(hops: u8, start: impl Fn(&Penstock, &Upstream) -> GateProxy) {
    let (server, upstream, _file) =
        serve(&format!("keys: {{ ip: {{ type: address, hops: {hops} }} }}{PER_REQUEST}"));
    let proxy = start(&server, &upstream);
    let lines = format!(
        "location / {{ proxy_pass http://{}; proxy_set_header Host $http_host; \
         proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; }}",
        proxy.address
    );
    assert_each_client_has_its_own_budget(
        &plain_nginx(&server, &upstream, &lines).address,
        &upstream,
        429,
    );
    // Someone who gets past the balancer is not believed.
    let direct =
        |claim| format!("GET /direct HTTP/1.1\r\nhost: site\r\nx-forwarded-for: 6.6.6.{claim}");
    assert_eq!(
        [1, 2, 3].map(|claim| send_from(5, &proxy.address, &direct(claim))),
        [200, 200, 429]
    );
}

/// Turns on the lines that the shipped file gives for a balancer.
fn trust_the_balancer(config: String) -> String {
    let lines = regex::Regex::new("# (set_real_ip_from|real_ip_header|trusted_proxies)").unwrap();
    lines.replace_all(&config, "$1").replace("192.0.2.0/24", "127.0.0.1/32")
}

#[test]
fn nginx_and_caddy_behind_a_balancer_give_each_client_its_own_budget() {
    assert_works_behind_a_balancer(1, |server, upstream| {
        GateProxy::nginx_edited(server, upstream, &trust_the_balancer)
    });
    assert_works_behind_a_balancer(2, |server, upstream| {
        GateProxy::caddy_edited(server, upstream, &trust_the_balancer)
    });
}

#[test]
#[ignore = "needs Traefik, which .ci/run installs"]
fn traefik_behind_a_balancer_does_so_too() {
    assert_works_behind_a_balancer(2, |server, upstream| {
        let edit = |config: String| {
            config.replace("middlewares: [penstock]", "middlewares: [behind-balancer]")
        };
        let trusted = "--entryPoints.web.forwardedHeaders.trustedIPs=127.0.0.1/32";
        GateProxy::traefik_edited(server, upstream, &edit, &[trusted])
    });
}

/// nginx with the directives that ingress-nginx's template gives an Ingress that has `auth-url`.
fn ingress(server: &Penstock, upstream: &Upstream, has_config_map: bool) -> GateProxy {
    let text = fs::read_to_string(project("deploy/gate/ingress-nginx.yaml")).unwrap();
    let documents = serde_yaml::Deserializer::from_str(&text);
    let documents: Vec<_> = documents.map(|one| Json::deserialize(one).unwrap()).collect();
    let url =
        documents[0]["metadata"]["annotations"]["nginx.ingress.kubernetes.io/auth-url"].as_str();
    let url = url.unwrap().replace("penstock.penstock.svc.cluster.local", "127.0.0.1");
    let usual = [
        ("Content-Length", ""),
        ("X-Forwarded-Proto", ""),
        ("X-Request-ID", "$request_id"),
        ("Host", "penstock"),
        ("X-Original-URL", "$scheme://$http_host$request_uri"),
        ("X-Original-Method", "$request_method"),
        ("X-Sent-From", "nginx-ingress-controller"),
        ("X-Real-IP", "$remote_addr"),
        ("X-Forwarded-For", "$remote_addr"),
        ("X-Auth-Request-Redirect", "$request_uri"),
    ];
    let own = documents[1]["data"].as_object().unwrap().iter().filter(|_| has_config_map);
    let headers =
        usual.into_iter().chain(own.map(|(name, value)| (&**name, value.as_str().unwrap())));
    let headers: String =
        headers.map(|(name, value)| format!("proxy_set_header {name} {value:?};")).collect();
    let lines = format!(
        "location = /_auth {{ internal; proxy_pass_request_body off; {headers} proxy_http_version 1.1; \
         set $target {url:?}; proxy_pass $target; }} \
         location / {{ auth_request /_auth; proxy_pass http://127.0.0.1:9000; }}"
    );
    plain_nginx(server, upstream, &lines)
}

#[test]
fn ingress_nginx_is_limited_and_its_clients_can_forge_nothing() {
    for has_config_map in [false, true] {
        let (server, upstream, _file) = serve(PER_REQUEST);
        let proxy = ingress(&server, &upstream, has_config_map);
        assert_each_client_has_its_own_budget(&proxy.address, &upstream, 403);
        if has_config_map {
            let get = |head| send_from(2, &proxy.address, head);
            assert_eq!(get("GET /new HTTP/1.1\r\nhost: site\r\nx-forwarded-host: outer"), 200);
            // nginx routes this by its first line, and tells the gate of its Host header.
            assert_eq!(get("GET http://site/login HTTP/1.1\r\nhost: other"), 500);
        }
    }
}

#[test]
fn nginx_charges_a_request_once_however_often_it_redirects_inside() {
    let (server, upstream, _file) = serve(
        "requests: [{ k: $header.x-k }]\n\
         descriptors: [{ key: k, rate_limit: { algorithm: sliding_log, limit: 6, per: 1d } }]",
    );
    let site = TempDir::new().unwrap();
    fs::write(site.path().join("index.html"), "page").unwrap();
    let lines =
        format!("root {}; index index.html; try_files $uri $uri/ /;", site.path().display());
    let proxy = GateProxy::nginx_edited(&server, &upstream, &|config| {
        config.replace("proxy_pass http://127.0.0.1:9000;", &lines)
    });
    for path in ["/index.html", "/", "/missing"] {
        let get = |_| proxy.get(path, &[("x-k", path.as_bytes())]);
        let replies: Vec<_> = (0..8).map(get).collect();
        let statuses: Vec<_> = replies.iter().map(|reply| reply.status).collect();
        assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 429, 429], "{path}");
        assert!(replies[0].header("ratelimit").starts_with("\"k\";r=5;"), "{:?}", replies[0]);
    }
}

#[test]
fn nginx_never_releases_a_request_ahead_of_its_turn() {
    let (server, upstream, _file) = serve(
        "requests: [{ k: all }]\n\
         descriptors: [{ key: k, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 1s, max_delay: 20s } }]",
    );
    // In another unit, the shipped timeouts are not replaced by long ones.
    let proxy = GateProxy::nginx_edited(&server, &upstream, &|config| {
        config.replace("timeout=2s", "timeout=2000ms").replace("timeout 2s", "timeout 2000ms")
    });
    let started = now();
    let statuses: Vec<_> = thread::scope(|scope| {
        let callers: Vec<_> = (0..15).map(|_| scope.spawn(|| proxy.get("/", &[]).status)).collect();
        callers.into_iter().map(|caller| caller.join().unwrap()).collect()
    });
    let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count() as u64;
    assert!((2..=1 + started.elapsed().as_secs()).contains(&count(200)), "{statuses:?}");
    assert_eq!(count(200) + count(429), 15);
}

#[test]
fn a_denial_has_the_operators_headers_through_every_proxy() {
    let (server, upstream, _file) = serve(
        "requests: [{ api_key: $header.x-api-key }]
denial: { headers: { Access-Control-Allow-Origin: '*', access-control-expose-headers: Retry-After } }
policies: { never: { algorithm: sliding_log, limit: 0, per: 1d } }
descriptors:
  - { key: api_key, value: usual, policy: never }
  - { key: api_key, value: body, policy: never, denial: { body: no } }
  - { key: api_key, value: own, policy: never, denial: { headers: { access-control-allow-origin: 'https://a%b' } } }",
    );
    let envoy = Envoy::start("envoy.yaml", server.grpc_port(), &upstream);
    let (nginx, caddy) =
        (GateProxy::nginx(&server, &upstream), GateProxy::caddy(&server, &upstream));
    for address in [&envoy.address, &nginx.address, &caddy.address] {
        for (key, expected) in [
            ("usual", (429, "*", "Retry-After")),
            ("body", (429, "*", "Retry-After")),
            ("own", (429, "https://a%b", "")),
            ("free", (200, "", "")),
        ] {
            let reply = client::get(address, "/", &[("x-api-key", key.as_bytes())]);
            let header = |name| reply.header(&format!("access-control-{name}"));
            assert_eq!(
                (reply.status, header("allow-origin"), header("expose-headers")),
                expected,
                "{key}"
            );
        }
    }
    assert_eq!(envoy.get("/", &[("x-api-key", b"own")]).json()["status"], 429);
    let mut check = client::check_body("api", "api_key=usual");
    check["forHttp"] = true.into();
    assert_eq!(
        server.post("/v1/check", check).json()["headers"]["access-control-allow-origin"],
        "*"
    );
}

#[test]
fn nginx_has_room_for_the_largest_denial() {
    let limit = |n| {
        format!("{{ name: {n:064}, budget: b{n}, algorithm: sliding_log, limit: 0, per: 365d }}")
    };
    let limits: Vec<_> = (0..16).map(limit).collect();
    let (server, upstream, _file) = serve(&format!(
        "requests: [{{ k: all }}]\ndenial: {{ headers: {{ a: {} }} }}\n\
         descriptors: [{{ key: k, rate_limits: [{}] }}]",
        "b".repeat(2047),
        limits.join(",")
    ));
    assert_eq!(GateProxy::nginx(&server, &upstream).get("/", &[]).status, 429);
}

#[test]
fn a_query_parameter_has_one_budget_however_it_is_spelt() {
    let (server, upstream, _file) = serve(
        "requests: [{ user: $Query.userId }, { tag: '$query.tag?' }]
policies: { once: { algorithm: sliding_log, limit: 1, per: 1d } }
descriptors: [{ key: user, policy: once }, { key: tag, policy: once }]",
    );
    let proxy = GateProxy::caddy(&server, &upstream);
    for (path, status) in [
        ("/?userId=a+b", 200),
        ("/x?other=1&user%49d=%61%20b", 429),
        ("/?userId=a+b&userId=a%20b", 429),
        ("/?other=1;userId=a+b", 429),
        ("/?userId=new&userId=a+b", 400),
        // Without the parameter, the caller's address stands in.
        ("/?userid=a+b", 200),
        ("/", 429),
        ("/?userId=c&tag=t", 200),
        ("/?userId=d&tag=t", 429),
    ] {
        assert_eq!(proxy.get(path, &[]).status, status, "{path}");
    }
    let lines = "x-forwarded-uri: /?userId=c#more";
    assert_eq!(raw_status(server.address("http"), "/v1/gate/api", lines), 429);
}

#[test]
fn the_gate_takes_exactly_the_documented_headers() {
    let (server, _, _file) = serve("requests: [{ k: all }]");
    let start = "GET /v1/gate/api HTTP/1.1\r\nhost: a\r\nx-filler: ";
    let of_size =
        |size: usize| format!("{start}{}", "x".repeat(size - start.len() - "\r\n\r\n".len()));
    let of_count = |count: usize| format!("{start}x{}", "\r\nx-more: x".repeat(count - 2));
    let heads = [of_size(64 << 10), of_size((64 << 10) + 1), of_count(100), of_count(101)];
    assert_eq!(heads.map(|head| send_from(1, server.address("http"), &head)), [200, 431, 200, 431]);
}
