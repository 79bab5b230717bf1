//! A Redis that answers, and says no.

use futures_util::future::join_all;

use crate::{
    proxies,
    support::{
        certificates::Authority,
        fleet::{self, Cluster},
        mode::{ALGORITHMS, MODES, Mode, a_rule_for_each_algorithm},
        penstock::Penstock,
        process::{eventually, free_port, replace_file},
        proxy::Proxy,
        redis::{PASSWORD, Redis},
    },
};

const RULES: &str = "\
- { key: classic, rate_limit: { unit: year, requests_per_unit: 3 } }
- { key: log, rate_limit: { algorithm: sliding_log, limit: 3, per: 1h } }
- { key: held, rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, hold: 1h } }";

/// The Go service's keys, for the domain `test`.
const CLASSIC_KEYS: &str = "~test_*";

/// The server must be unready from the start, since a rollout would go on after one good answer.
#[track_caller]
pub fn assert_refused(server: &Penstock, remedy: &str) {
    assert_eq!(server.get("/readyz").status, 503, "{remedy}");
    assert_eq!(server.metric("penstock_store_up"), 0.0);
    let lines = server.logged("Redis ");
    let explains = |line: &&serde_json::Value| line["remedy"].to_string().contains(remedy);
    let line = lines.iter().find(explains).unwrap_or_else(|| panic!("no {remedy:?} in {lines:?}"));
    eprintln!("{}: {}", line["error"].as_str().unwrap(), line["remedy"]);
    assert!(!server.process.log().contains(PASSWORD));
}

#[track_caller]
fn assert_mended(server: &Penstock) {
    eventually("it is ready", || (server.get("/readyz").status == 200).then_some(()));
    server.await_metric("penstock_store_up", 1.0);
    assert_eq!([server.admitted("classic", 10), server.admitted("log", 10)], [3, 3]);
}

#[test]
fn a_user_who_lacks_something_is_unready_until_given_it() {
    for mode in MODES {
        let redis = Redis::start();
        let lacks = [
            ("resetpass >another", "password"),
            ("-eval", "ACL"),
            ("-evalsha", "ACL"),
            ("-set", "ACL"),
            ("-setrange", "ACL"),
            ("-hset", "ACL"),
            ("resetkeys ~test_*", "ACL"),
            // Now that an earlier replica has left Redis the scripts.
            ("-eval", "ACL"),
        ];
        let lacks_classic_keys = (mode == Mode::DropIn).then_some(("resetkeys ~penstock:*", "ACL"));
        for (rule, remedy) in lacks.into_iter().chain(lacks_classic_keys) {
            eprintln!("with {rule}");
            redis.run::<()>("FLUSHALL");
            let url = redis.add_documented_user(&format!("{CLASSIC_KEYS} {rule}"));
            let server = mode.start(&url, RULES);
            assert_refused(&server, remedy);
            redis.add_documented_user(CLASSIC_KEYS);
            assert_mended(&server);
        }
    }
}

#[test]
fn a_missing_password_or_a_replica_is_unready_until_mended() {
    for mode in MODES {
        let redis = Redis::start_on(free_port(), &[&format!("requirepass {PASSWORD}")]);
        let server = mode.start(&redis.url(), RULES);
        assert_refused(&server, "password");
        redis.run::<()>("ACL SETUSER default nopass");
        assert_mended(&server);

        let primary = fleet::primary();
        let replica = fleet::replica_of(&primary);
        let server = mode.start(&replica.url(), RULES);
        assert_refused(&server, "name the primary");
        replica.run::<()>("REPLICAOF NO ONE");
        assert_mended(&server);
    }
}

#[test]
fn the_wrong_kind_of_server_is_unready() {
    let (cluster, single) = (Cluster::start(), Redis::start());
    let sentinel = fleet::sentinel(&single, &[]);
    let scriptless =
        Redis::start_on(free_port(), &["rename-command EVAL ''", "rename-command EVALSHA ''"]);
    for mode in MODES {
        for (wrong, remedy) in
            [(&cluster.nodes[0], "scheme"), (&sentinel, "scheme"), (&scriptless, "EVAL")]
        {
            let (address, right) = (Proxy::start(wrong.port), Redis::start());
            let server = mode.start(&address.url(), RULES);
            assert_refused(&server, remedy);
            address.point_at(Some(right.port));
            assert_mended(&server);
        }
        let server = mode.start(&format!("redis+cluster://{}", single.address()), RULES);
        assert_refused(&server, "use redis://");
    }
    let through_a_proxy = format!("redis+proxy://{}", cluster.nodes[1].address());
    assert_refused(&Mode::Serve.start(&through_a_proxy, RULES), "scheme");
}

#[test]
fn a_certificate_that_is_not_trusted_is_unready_until_it_is() {
    for mode in MODES {
        let (authority, port) = (Authority::new(), free_port());
        let issued = authority.issue("127.0.0.1");
        let tls = format!(
            "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-auth-clients no",
            issued.cert, issued.key
        );
        let (_redis, stranger) = (Redis::start_on(free_port(), &[&tls]), Authority::new());
        let trusted = stranger.cert();
        let url = format!("rediss://127.0.0.1:{port}");
        let server = mode.start_with(&url, RULES, &[("PENSTOCK_REDIS_CA_FILE", &trusted)]);
        assert_refused(&server, "check the CA");
        replace_file(&trusted, std::fs::read(authority.cert()).unwrap());
        assert_mended(&server);
    }
}

#[test]
fn a_url_that_is_wrong_about_tls_or_about_the_protocol_is_unready() {
    let (authority, port) = (Authority::new(), free_port());
    let issued = authority.issue("redis.test");
    let tls = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-auth-clients no",
        issued.cert, issued.key
    );
    let (redis, web) = (Redis::start_on(free_port(), &[&tls]), Penstock::start(RULES, &[]));
    for (url, remedy) in [
        (format!("redis://127.0.0.1:{port}"), "scheme"),
        (format!("redis+cluster://127.0.0.1:{port}"), "scheme"),
        (format!("rediss://{}", redis.address()), "scheme"),
        (format!("redis+sentinel://{}/name", redis.address()), "name the sentinels"),
        (format!("redis://{}", web.address("http")), "leads to Redis"),
    ] {
        assert_refused(&Mode::Serve.start(&url, RULES), remedy);
    }
}

#[test]
fn a_client_certificate_that_redis_refuses_is_unready() {
    let (authority, port, stranger) = (Authority::new(), free_port(), Authority::new());
    let (issued, root, wrong) =
        (authority.issue("127.0.0.1"), authority.cert(), stranger.issue("client"));
    let tls = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {root}",
        issued.cert, issued.key
    );
    let (_redis, url) =
        (Redis::start_on(free_port(), &[&tls]), format!("rediss://127.0.0.1:{port}"));
    for identity in [&[][..], &["--redis-cert-file", &wrong.cert, "--redis-key-file", &wrong.key]] {
        let flags = [&["--redis", &url, "--redis-ca-file", &root], identity].concat();
        assert_refused(&Penstock::start(RULES, &flags), "client certificate");
    }
}

#[test]
fn a_cluster_that_announces_addresses_under_tls_is_told_of_the_server_name() {
    let (authority, port) = (Authority::new(), free_port());
    let (issued, root) = (authority.issue("localhost"), authority.cert());
    let config = format!(
        "cluster-enabled yes\ncluster-port {}\ncluster-announce-ip 127.0.0.1\ntls-cluster yes\ntls-port {port}\n\
         tls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {root}\ntls-auth-clients no",
        free_port(),
        issued.cert,
        issued.key
    );
    let node = Redis::start_on(free_port(), &[&config]);
    node.run::<()>("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("it is up", || {
        node.run::<String>("CLUSTER INFO").contains("state:ok").then_some(())
    });
    let flags =
        ["--redis", &format!("rediss+cluster://localhost:{port}"), "--redis-ca-file", &root];
    assert_refused(&Penstock::start(RULES, &flags), "--redis-server-name");
    assert_mended(&Penstock::start(
        RULES,
        &[&flags[..], &["--redis-server-name", "localhost"]].concat(),
    ));
}

#[test]
fn a_user_who_cannot_read_the_overrides_is_unready_until_it_can() {
    let redis = Redis::start();
    let server = Mode::Serve.start(&redis.add_documented_user("-hscan"), RULES);
    assert_eq!((server.get("/readyz").status, server.metric("penstock_store_up")), (503, 0.0));
    redis.add_documented_user("");
    assert_mended(&server);
}

#[test]
fn a_store_that_has_worked_or_is_only_away_leaves_readiness_alone() {
    for mode in MODES {
        let away = mode.start(&format!("redis://127.0.0.1:{}", free_port()), RULES);
        assert_eq!((away.get("/readyz").status, away.metric("penstock_store_up")), (200, 0.0));

        let redis = Redis::start();
        let server = mode.start(&redis.add_documented_user(CLASSIC_KEYS), RULES);
        redis.run::<()>("ACL SETUSER penstock -evalsha");
        server.await_metric("penstock_store_up", 0.0);
        assert!(server.check("classic=other").degraded);
        assert_eq!(server.get("/readyz").status, 200);
        redis.run::<()>("ACL SETUSER penstock +evalsha");
        assert_mended(&server);
    }
}

#[test]
fn the_documented_user_can_do_everything() {
    let (single, cluster) = (Redis::start(), Cluster::start());
    let rules = format!("{}{}", a_rule_for_each_algorithm(3), RULES.split_once('\n').unwrap().1);
    for (run, mode) in MODES.into_iter().enumerate() {
        let keys = if mode == Mode::DropIn { CLASSIC_KEYS } else { "" };
        let add_user =
            |node: &Redis| node.add_documented_user(&format!("+cluster|slots +asking {keys}"));
        let node_urls: Vec<_> = cluster.nodes.iter().map(add_user).collect();
        for url in [single.add_documented_user(keys), node_urls[0].replace("://", "+cluster://")] {
            let mut servers = [(); 2].map(|()| mode.start(&url, &rules));
            proxies::everything_works(&servers, run);
            for key in ALGORITHMS {
                assert_eq!(servers[0].admitted(&format!("{key}=own{run}"), 5), 3, "{key}");
            }
            servers.iter_mut().for_each(Penstock::stop);
        }
    }
    for redis in cluster.nodes.iter().chain([&single]) {
        assert_eq!(redis.run::<Vec<redis::Value>>("ACL LOG"), []);
    }
}

#[test]
fn scripts_that_may_not_read_the_time_use_the_replicas() {
    for mode in MODES {
        let (limited, renamed) =
            (Redis::start(), Redis::start_on(free_port(), &["rename-command TIME ''"]));
        for url in [limited.add_documented_user(&format!("{CLASSIC_KEYS} -time")), renamed.url()] {
            let servers = [(); 2].map(|()| mode.start(&url, RULES));
            proxies::everything_works(&servers, 0);
            assert_eq!(servers[0].logged("does not let scripts call TIME").len(), 1);
            assert_eq!(servers[0].metric("penstock_store_failures_total"), 0.0);
            servers[0].await_metric("penstock_replicas", 2.0);
        }
    }
}

/// Among calls that must all be decided exactly.
async fn assert_fails_alone(server: &Penstock, bad: &str) {
    let client = server.grpc().await;
    for round in 0..20 {
        let good = format!("classic=good{round} log={round}");
        let calls: Vec<_> = (0..40).map(|n| if n % 4 == 0 { bad } else { &good }).collect();
        let answers = join_all(calls.iter().map(|call| client.ask(call))).await;
        let admitted = |wanted: &str| {
            let own = calls.iter().zip(&answers).filter(|(call, _)| **call == wanted);
            own.filter(|(_, answer)| answer.is_allowed()).count()
        };
        assert_eq!([admitted(&good), admitted(bad)], [3, 10]);
        assert_eq!(server.metric("penstock_store_up"), 1.0);
    }
    assert_eq!(server.metric("penstock_store_failures_total"), 200.0);
    assert!(!server.process.log().contains("Redis is unavailable"));
}

#[tokio::test]
async fn a_key_that_holds_something_else_fails_only_its_own_calls() {
    for mode in MODES {
        for (bad, write, kind) in [("classic=bad", "SET", "string"), ("log=bad", "RPUSH", "list")] {
            let redis = Redis::start();
            let server = mode.start(&redis.url(), RULES);
            server.check(bad);
            let key = redis.budget_keys().pop().unwrap();
            redis.run::<()>(&format!("DEL {key}"));
            redis.run::<()>(&format!("{write} {key} stranger"));
            assert_fails_alone(&server, bad).await;
            assert_eq!(redis.run::<String>(&format!("TYPE {key}")), kind);
        }
    }
}

#[tokio::test]
async fn a_key_outside_the_users_patterns_fails_only_its_own_calls() {
    let redis = Redis::start();
    let server = Mode::DropIn.start(&redis.add_documented_user("~test_classic_[gp]*"), RULES);
    assert_fails_alone(&server, "classic=bad").await;
    assert!(!server.process.log().contains("classic_bad"));
}

#[test]
fn a_user_who_may_run_no_script_is_not_probed_on_every_partition() {
    let redis = Redis::start();
    let _server = Mode::DropIn.start(&redis.add_documented_user("-@scripting"), RULES);
    let rejected = |command: &str| {
        let stats = redis.run::<String>("INFO commandstats");
        let line = stats.lines().find(|line| line.starts_with(&format!("cmdstat_{command}:")))?;
        line.split([',', '='])
            .skip_while(|word| *word != "rejected_calls")
            .nth(1)?
            .parse::<u64>()
            .ok()
    };
    eventually("three probes are refused", || rejected("eval").filter(|&count| count >= 3));
    let (samples, probes) = (rejected("evalsha").unwrap(), rejected("eval").unwrap());
    assert!(samples < 16 * probes, "{samples} for {probes}");
}
