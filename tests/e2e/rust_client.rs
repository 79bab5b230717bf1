//! The crate penstock-client, against real servers.

mod charged_once;
mod relay;

use std::{convert::Infallible, fs, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{FutureExt, future::join_all};
use http_body_util::{BodyExt, Full};
use penstock_client::{
    Builder, Call, Certificate, Client, ClientTlsConfig, Error, Identity, LimitLayer, RetryBudget,
    WhenAway,
};
use tower::{Layer, ServiceExt, service_fn};

use crate::support::{
    certificates::Authority,
    penstock::Penstock,
    process::{NEVER, Signal, eventually, free_port, is_strict, now},
    redis::Redis,
};

const RULES: &str = "\
- { key: once, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d } }
- { key: bucket, rate_limit: { algorithm: token_bucket, limit: 10, per: 1s } }
- { key: window, rate_limit: { algorithm: fixed_window, limit: 10, per: 1s } }
- { key: many, rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d } }
- { key: stream, rate_limit: { algorithm: concurrency, limit: 1, hold: 2s } }
- { key: slots, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, adaptive: { latency: 50m } } }
- { key: provider, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, pausable: true } }
- { key: tokens, rate_limit: { algorithm: sliding_log, limit: 1000, per: 1d, hold: 1h, cost: { output: 1 } } }";

fn builder(addresses: &[&str], when_away: WhenAway) -> Builder {
    Client::builder(addresses.to_vec(), when_away).timeout(NEVER)
}

fn client_of(server: &Penstock) -> Client {
    builder(&[server.address("grpc")], WhenAway::Closed).build().unwrap()
}

fn call(key: &str) -> Call {
    Call::new("test").descriptor([(key, "v")])
}

#[tokio::test]
async fn acquire_gives_up_at_once_on_what_cannot_pass_in_time() {
    let server = Penstock::start(RULES, &[]);
    let client = client_of(&server);
    assert!(client.check(&call("once")).await.unwrap().allowed);
    let late = client.acquire(&call("once"), NEVER).await.unwrap();
    assert!(!late.allowed && late.attempts == 1 && late.retry_after > Some(NEVER), "{late:?}");
    let too_dear = Call::new("test").descriptor_costing([("bucket", "v")], 11);
    let never = client.acquire(&too_dear, Duration::MAX).await.unwrap();
    assert_eq!((never.allowed, never.attempts, never.retry_after), (false, 1, None));
    assert!(matches!(client.check(&Call::new("test")).await, Err(Error::Refused(_))));
    assert!(matches!(builder(&["http://a"], WhenAway::Open).build(), Err(Error::Settings(_))));
    assert!(
        builder(&[server.address("grpc")], WhenAway::Open).timeout(Duration::ZERO).build().is_err()
    );
}

#[tokio::test]
async fn fifty_callers_get_through_ten_a_second_with_few_attempts() {
    let server = Penstock::start(RULES, &[]);
    for key in ["bucket", "window"] {
        let (client, call, started) = (client_of(&server), call(key), now());
        let decisions = join_all((0..50).map(|_| client.acquire(&call, NEVER))).await;
        let attempts = decisions.iter().map(|own| own.as_ref().unwrap().attempts).sum::<u32>();
        eprintln!("{key}: {attempts} attempts in {:.1?}", started.elapsed());
        assert!(decisions.into_iter().all(|own| own.unwrap().allowed));
        assert!(attempts < 200, "without jitter it would be 870");
        assert!(!is_strict() || attempts < 150 && started.elapsed().as_secs() < 7);
    }
}

#[tokio::test]
async fn without_a_server_calls_get_the_chosen_answer_and_few_are_tried() {
    let nobody = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    for when_away in [WhenAway::Open, WhenAway::Closed] {
        let budget = RetryBudget { burst: 2.0, per_second: 0.0, per_call: 0.0 };
        let client =
            builder(&[&nobody[0], &nobody[1]], when_away).retry_budget(budget).build().unwrap();
        let (started, mut attempts) = (now(), 0);
        for number in 0..1_000 {
            let patience = if number < 10 { Duration::ZERO } else { NEVER };
            let decision = client.acquire(&call("many"), patience).await.unwrap();
            assert_eq!((decision.allowed, decision.away), (when_away == WhenAway::Open, true));
            assert!(
                decision.attempts <= if number < 2 { 2 } else { 1 },
                "the budget has two retries"
            );
            attempts += u64::from(decision.attempts);
        }
        eprintln!(
            "{when_away:?}: {attempts} attempts for 1,000 calls in {:.1?}",
            started.elapsed()
        );
        assert!(attempts <= 6 + 2 * started.elapsed().as_secs(), "{attempts}");
    }
}

#[tokio::test]
async fn a_failed_store_opens_no_breaker() {
    let mut redis = Redis::start();
    let rules = "\
- { key: errs, rate_limit: { algorithm: gcra, limit: 1, per: 1d, on_store_failure: error } }
- { key: shut, rate_limit: { algorithm: gcra, limit: 1, per: 1d, on_store_failure: closed } }";
    let server = Penstock::start(rules, &["--redis", &redis.url()]);
    redis.process.kill();
    let client = builder(&[server.address("grpc")], WhenAway::Open).build().unwrap();
    for _ in 0..5 {
        let decision = client.check(&call("errs")).await.unwrap();
        assert_eq!((decision.allowed, decision.away, decision.attempts), (true, true, 1));
    }
    assert!(!client.check(&call("shut")).await.unwrap().allowed);
}

#[tokio::test]
async fn a_check_that_may_have_been_charged_is_not_sent_again_and_a_settle_is() {
    let redis = Redis::start();
    let [mut first, second] = [(); 2].map(|()| Penstock::start(RULES, &["--redis", &redis.url()]));
    let client = builder(&[first.address("grpc"), second.address("grpc")], WhenAway::Closed);
    let (client, metered) = (
        client.timeout(Duration::from_secs(2)).build().unwrap(),
        call("tokens").amount("output", 100),
    );
    let mut reserved = Vec::new();
    while reserved.len() < 2 {
        reserved.extend(client.check(&metered).await.ok().filter(|own| own.allowed));
    }
    first.process.signal(Signal::STOP);
    let many = call("many");
    let decisions = join_all((0..2).map(|_| client.acquire(&many, NEVER))).await;
    let mut outcomes: Vec<_> =
        decisions.into_iter().flatten().map(|own| (own.away, own.attempts)).collect();
    outcomes.sort_unstable();
    assert!(outcomes == [(false, 1), (true, 1)] || !is_strict() && outcomes == [(true, 1); 2]);

    first.process.kill();
    let before = second.left("tokens=v");
    for mut decision in reserved {
        decision.reservation.usage.amounts.insert("output".into(), 7);
        decision.reservation.settle().await.unwrap();
    }
    assert_eq!(second.left("tokens=v"), before + 2 * 93);
    let answered = join_all((0..4).map(|_| client.check(&many))).await;
    assert!(
        answered.into_iter().all(|own| own.unwrap().allowed),
        "one that was not sent goes to the other"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_reservation_renews_itself_and_is_freed_when_its_work_is_cancelled() {
    let server = Penstock::start(RULES, &[]);
    let client = client_of(&server);
    // A starved machine can miss the renewals, and then gets another try.
    let decision = loop {
        let decision = client.acquire(&call("stream"), NEVER).await.unwrap();
        tokio::time::sleep(Duration::from_secs(3)).await;
        if server.left("stream=v") == 0 {
            break decision;
        }
    };
    assert!(decision.reservation.settle().await.unwrap());

    let mut decision = client.check(&call("provider")).await.unwrap();
    decision.reservation.usage.pause = Some(Duration::MAX);
    let work = tokio::spawn(async move {
        let _held = decision;
        std::future::pending::<()>().await;
    });
    work.abort();
    server.await_metric(r#"penstock_settles_total{result="settled"}"#, 2.0);
    assert!(server.manage("explain test provider=v").unwrap().contains("paused"));

    assert!(
        client.check(&call("slots")).now_or_never().is_none(),
        "it is dropped before its answer"
    );
    server.await_metric(r#"penstock_settles_total{result="settled"}"#, 3.0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_layer_passes_on_the_server_s_answer_and_holds_a_slot_until_the_body_ends() {
    let mut server = Penstock::start(RULES, &[]);
    let layer = LimitLayer::new(client_of(&server), |request| request.uri.query().map(call));
    let service = layer.layer(service_fn(async |_: http::Request<()>| {
        Ok::<_, Infallible>(http::Response::new(Full::<Bytes>::from("served")))
    }));
    let get = async |path| {
        service.clone().oneshot(http::Request::get(path).body(()).unwrap()).await.unwrap()
    };
    assert_eq!(get("/?once").await.headers()["ratelimit-remaining"], "0");
    let denied = get("/?once").await;
    assert!(denied.status() == 429 && denied.headers().contains_key("retry-after"));
    assert_eq!(denied.headers()["content-type"], "application/problem+json");
    assert!(denied.into_body().collect().await.unwrap().to_bytes().ends_with(br#"["once"]}"#));

    let streaming = get("/?slots").await;
    assert_eq!(server.left("slots=v"), 8);
    assert_eq!(streaming.into_body().collect().await.unwrap().to_bytes(), "served");
    eventually("the slot is freed", || (server.left("slots=v") == 9).then_some(()));
    server.stop();
    assert_eq!([get("/?many").await.status(), get("/").await.status()], [503, 200]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_provider_s_retry_after_pauses_every_replica() {
    let redis = Redis::start();
    let replicas = [(); 3].map(|()| Penstock::start(RULES, &["--redis", &redis.url()]));
    let clients = replicas.each_ref().map(client_of);
    let far_date = "Fri, 01 Jan 2100 00:00:00 GMT";
    for (status, retry_after, seconds) in
        [(301, "500", 0), (429, "soon", 0), (429, "500", 500), (503, far_date, 600)]
    {
        let response = http::Response::builder().status(status).header("retry-after", retry_after);
        let response = response.body(()).unwrap();
        let mut reservation = clients[0].check(&call("provider")).await.unwrap().reservation;
        reservation.usage.record_response(response.status(), response.headers());
        assert!(reservation.settle().await.unwrap());
        for client in &clients {
            let decision = client.check(&call("provider")).await.unwrap();
            let wait = decision.retry_after.unwrap_or_default().as_secs();
            assert_eq!(decision.allowed, seconds == 0, "{status}, {retry_after}");
            assert!(wait <= seconds && seconds <= wait + 120, "{wait}");
            decision.reservation.settle().await.unwrap();
        }
        replicas[0].manage("reset test provider=v").unwrap();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_layer_reports_a_response_s_code_and_its_retry_after() {
    let server = Penstock::start(RULES, &[]);
    let layer = LimitLayer::new(client_of(&server), |request| request.uri.query().map(call));
    let service = layer.layer(service_fn(async |request: http::Request<()>| {
        let response = http::Response::builder().status(&request.uri().path()[1..]);
        Ok::<_, Infallible>(
            response.header("retry-after", "500").body(Full::<Bytes>::default()).unwrap(),
        )
    }));
    let get = |path| service.clone().oneshot(http::Request::get(path).body(()).unwrap());
    let mut settled = 0.0;
    for (path, limit) in [("/429?slots", 9), ("/503?slots", 8)] {
        for _ in 0..4 {
            drop(join_all([path; 8].map(get)).await);
            settled += 8.0;
            server.await_metric(r#"penstock_settles_total{result="settled"}"#, settled);
        }
        assert_eq!(server.left("slots=v"), limit);
    }
    drop(get("/429?provider").await);
    eventually("it is paused", || (server.left("provider=v") == 0).then_some(()));
}

#[tokio::test]
async fn it_speaks_mutual_tls_and_warns_once_of_a_call_that_matches_no_rule() {
    let authority = Authority::new();
    let (ca, own, caller) =
        (authority.cert(), authority.issue("127.0.0.1"), authority.issue("caller"));
    let server = Penstock::start(
        RULES,
        &["--tls-cert-file", &own.cert, "--tls-key-file", &own.key, "--tls-client-ca-file", &ca],
    );
    let read = |path| fs::read(path).unwrap();
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&ca)));
    let tls = tls.identity(Identity::from_pem(read(&caller.cert), read(&caller.key)));
    let client = builder(&[server.address("grpc")], WhenAway::Closed).tls(tls).build().unwrap();

    let log = tempfile::NamedTempFile::new().unwrap();
    let _logging = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).finish(),
    );
    let mistyped = Call::new("tset").descriptor([("many", "secret")]);
    for call in [call("many"), call("other"), mistyped.clone(), mistyped] {
        assert!(client.check(&call).await.unwrap().allowed);
    }
    client.check(&call("many")).await.unwrap().reservation.usage.cost = Some(500);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("no reservation, so it is not charged"), "{log}");
    assert!(
        log.matches("match no rule").count() == 2
            && log.contains("tset")
            && !log.contains("secret"),
        "{log}"
    );
}
