//! TLS, passwords and Unix sockets, towards callers and towards Redis.

use std::fs;

use tempfile::TempDir;
use tonic::{Code, transport::Endpoint};

use crate::{
    outages::THREE,
    support::{
        certificates::{Authority, Issued},
        client::{Grpc, request},
        credentials::Credentials,
        penstock::Penstock,
        process::{free_port, in_time, replace_file},
        redis::Redis,
    },
};

pub async fn is_served(server: &Penstock, trusting: &Authority, showing: Option<&Issued>) -> bool {
    let caller = Credentials { ca: Some(&trusting.cert()), certificate: showing, token: None };
    let rpc = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    caller.call(server.address("grpc"), rpc, request("k")).await == Code::Ok
}

#[tokio::test]
async fn mutual_tls_checks_the_name_and_follows_a_rotation() {
    const MESH: &str = "spiffe://mesh/envoy";
    let (old, new) = (Authority::new(), Authority::new());
    let (own, ca, names) = (old.issue("127.0.0.1"), old.cert(), format!("{MESH},edge.test"));
    let files =
        ["--tls-cert-file", &own.cert, "--tls-key-file", &own.key, "--tls-client-ca-file", &ca];
    let server = Penstock::start(THREE, &[&files[..], &["--tls-client-san", &names]].concat());
    for (showing, served) in [
        (Some(old.issue(MESH)), true),
        (Some(old.issue("edge.test")), true),
        (Some(old.issue("spiffe://mesh/other")), false),
        (Some(new.issue(MESH)), false),
        (None, false),
    ] {
        assert_eq!(is_served(&server, &old, showing.as_ref()).await, served);
    }

    let install = |from: &str, to: &str| replace_file(to, fs::read(from).unwrap());
    let renewed = new.issue("127.0.0.1");
    install(&renewed.cert, &own.cert);
    server.await_metric(r#"penstock_tls_reloads_total{result="failure"}"#, 1.0);
    assert!(
        is_served(&server, &old, Some(&old.issue(MESH))).await,
        "half a rotation changes nothing"
    );
    install(&new.cert(), &ca);
    install(&renewed.key, &own.key);
    server.await_metric(r#"penstock_tls_reloads_total{result="success"}"#, 1.0);
    assert!(is_served(&server, &new, Some(&new.issue(MESH))).await);
    assert!(!is_served(&server, &new, Some(&old.issue(MESH))).await);
}

#[tokio::test]
async fn redis_is_reached_over_mutual_tls_and_its_name_is_checked() {
    let (authority, port) = (Authority::new(), free_port());
    let (theirs, ours, ca) =
        (authority.issue("redis.test"), authority.issue("penstock"), authority.cert());
    let settings = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {ca}",
        theirs.cert, theirs.key
    );
    let _redis = Redis::start_on(free_port(), &[&settings]);
    let url = format!("rediss://127.0.0.1:{port}");
    let trust = ["--redis-ca-file", &ca];
    let name = ["--redis-server-name", "redis.test"];
    let show = ["--redis-cert-file", &ours.cert, "--redis-key-file", &ours.key];
    for (flags, works) in [
        ([&trust[..], &name, &show].concat(), true),
        ([&name[..], &show].concat(), false),
        ([&trust[..], &show].concat(), false),
        ([trust, name].concat(), false),
    ] {
        let server = Penstock::start(THREE, &[&["--redis", &url], &flags[..]].concat());
        assert_eq!(server.grpc().await.ask("k").await.is_degraded(), !works, "{flags:?}");
    }
}

#[tokio::test]
async fn a_password_rotates_without_a_restart() {
    let manual = fs::read_to_string(crate::support::project("docs/redis.md")).unwrap();
    let user = manual.lines().find(|line| line.starts_with("user penstock")).unwrap();
    let redis = Redis::start_on(free_port(), &[&user.replace("PASSWORD", "first-secret")]);
    let files = TempDir::new().unwrap();
    let file = files.path().join("password").display().to_string();
    fs::write(&file, "first-secret\r\n").unwrap();
    let url = format!("redis://penstock@{}/2", redis.address());
    let mut server = Penstock::start(
        THREE,
        &["--redis", &url, "--redis-password-file", &file, "--log-level", "debug"],
    );
    let client = server.grpc().await;
    assert_eq!(client.admitted("k", 1).await, 1);

    redis.run::<()>("ACL SETUSER penstock resetpass >second-secret");
    redis.run::<()>("CLIENT KILL USER penstock");
    server.await_metric("penstock_store_up", 0.0);
    fs::write(&file, "second-secret").unwrap();
    assert!(client.enforcing("k").await.is_allowed());
    assert_eq!(client.admitted("k", 5).await, 1);
    server.stop();
    assert!(!server.process.log().contains("-secret"));
    assert!(redis.run::<String>("INFO keyspace").contains("db2:"));
    assert!(!redis.run::<String>("INFO errorstats").contains("NOPERM"));
}

#[tokio::test]
async fn unix_sockets_serve_on_both_sides_and_outlive_a_crash() {
    let files = TempDir::new().unwrap();
    let path = |name: &str| files.path().join(name).display().to_string();
    let _redis = Redis::start_on(free_port(), &[&format!("unixsocket {}", path("redis"))]);
    let (url, address) =
        (format!("redis+unix://{}", path("redis")), format!("unix:{}", path("grpc")));
    for admitted in [2, 1] {
        let _server = Penstock::start(THREE, &["--redis", &url, "--grpc-addr", &address]);
        let endpoint = Endpoint::from_shared(address.clone()).unwrap();
        let channel = in_time("it connects", endpoint.connect()).await.unwrap();
        let client = Grpc { channel, timeout: None };
        client.enforcing("k*0").await;
        assert_eq!(client.admitted("k", 2).await, admitted);
    }
}
