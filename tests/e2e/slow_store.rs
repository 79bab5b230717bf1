//! A Redis that answers after the caller's deadline, or not at all.

use std::{
    thread,
    time::{Duration, Instant},
};

use futures_util::future::join_all;

use crate::support::{
    client::{PatientGrpc, check_body},
    envoy::Envoy,
    mode::{ALGORITHMS, MODES, Mode, a_rule_for_each_algorithm},
    penstock::Penstock,
    process::{PATIENCE, eventually, is_strict, longer_and_longer, now},
    proxy::Proxy,
    redis::Redis,
    upstream::Upstream,
};

const QUOTA: usize = 100;
const CALLERS: usize = 4;

fn monthly_quota(mode: Mode) -> String {
    let rate = match mode {
        Mode::Serve => format!("algorithm: fixed_window, limit: {QUOTA}, calendar: month"),
        Mode::DropIn => format!("unit: month, requests_per_unit: {QUOTA}"),
    };
    format!("- {{ key: api_key, rate_limit: {{ {rate} }} }}")
}

struct Request {
    began: Instant,
    status: u16,
}

/// Each caller goes on until it has been denied 15 times in a row, Envoy's own timeouts aside.
fn call_until_denied(envoys: &[Envoy], owner: &str) -> Vec<Request> {
    let call = |envoy: &Envoy| {
        let (mut requests, mut denials, started) = (Vec::new(), 0, now());
        while denials < 15 {
            assert!(started.elapsed() < PATIENCE, "{owner} is not denied");
            let began = now();
            let status = envoy.get("/", &[("x-api-key", owner.as_bytes())]).status;
            denials = if status == 200 { 0 } else { denials + u32::from(status == 429) };
            requests.push(Request { began, status });
        }
        requests
    };
    thread::scope(|scope| {
        let callers = envoys.iter().cycle().take(CALLERS).map(|envoy| scope.spawn(|| call(envoy)));
        callers.collect::<Vec<_>>().into_iter().flat_map(|one| one.join().unwrap()).collect()
    })
}

fn count(requests: &[Request], status: u16) -> usize {
    requests.iter().filter(|request| request.status == status).count()
}

/// The bound of the histogram's last bucket that is in use.
fn longest_round_trip(server: &Penstock) -> Duration {
    let page = server.get("/metrics").body;
    let buckets = page.lines().filter_map(|line| {
        let rest = line.strip_prefix("penstock_store_duration_seconds_bucket{le=\"")?;
        rest.split_once("\"} ")
    });
    let buckets: Vec<_> = buckets.collect();
    let (bound, _) = buckets.iter().find(|(_, count)| *count == buckets.last().unwrap().1).unwrap();
    Duration::try_from_secs_f64(bound.parse().unwrap()).unwrap_or(PATIENCE)
}

fn quota_holds(mode: Mode, replicas: usize) {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let link = Proxy::start(redis.port);
    let start = |_| mode.start(&link.url(), &monthly_quota(mode));
    let servers: Vec<_> = (0..replicas).map(start).collect();
    let in_front = |server: &Penstock| Envoy::start_hurried(server.grpc_port(), &upstream);
    let envoys: Vec<_> = servers.iter().map(in_front).collect();
    for delay in [15, 30, 100].map(Duration::from_millis) {
        let [spent, fresh] = ["spent", "fresh"].map(|name| format!("{name}{}", delay.as_millis()));
        link.delay(Duration::ZERO);
        servers.iter().for_each(|server| drop(server.check(&format!("api_key={spent}*{QUOTA}"))));
        link.delay(delay);
        assert_eq!(count(&call_until_denied(&envoys, &spent), 200), 0);

        let requests = call_until_denied(&envoys, &fresh);
        let (admitted, timed_out) = (count(&requests, 200), count(&requests, 500));
        let measured = servers.iter().map(longest_round_trip).max().unwrap();
        let round_trip = if is_strict() { delay } else { measured };
        let admitted_within_one = |first: &Request| {
            let span = first.began..first.began + round_trip;
            requests.iter().filter(|one| one.status != 429 && span.contains(&one.began)).count()
        };
        let in_one_round_trip = requests.iter().map(admitted_within_one).max().unwrap();

        // A budget shows no more than its limit as used.
        let (owner, raised) = (format!("api_key={fresh}"), 1_000_000);
        servers[0].set_override(&owner, raised);
        let held = eventually("Redis holds what was admitted", || {
            Some((raised - servers[0].left(&owner)) as usize).filter(|&held| held >= admitted)
        });
        eprintln!(
            "{mode:?} x{replicas}, {delay:?}: {admitted} of {} admitted, {timed_out} timed out in \
             Envoy, {in_one_round_trip} in one round trip, Redis holds {held}",
            requests.len()
        );
        // A replica hears of another's calls only when they have been to Redis and its own are back.
        assert!(admitted <= QUOTA + replicas * in_one_round_trip);
        assert!(admitted + timed_out >= QUOTA);
        // A classic limit charges its denials too.
        assert!(held <= if mode == Mode::Serve { admitted + timed_out } else { requests.len() });
    }
    assert!(servers.iter().all(|server| server.metric("penstock_lost_charges_total") == 0.0));
}

#[test]
fn a_quota_holds_behind_envoy_on_a_slow_redis() {
    MODES.into_iter().for_each(|mode| quota_holds(mode, 1));
}

#[test]
fn a_quota_holds_across_two_replicas_on_a_slow_redis() {
    quota_holds(Mode::Serve, 2);
}

fn retry_seconds(server: &Penstock, call: &str) -> f64 {
    let mut body = check_body("test", call);
    body["noWait"] = true.into();
    let answer = server.post("/v1/check", body).json();
    assert_eq!(answer["allowed"], false, "{call}");
    answer["retryAfter"].as_str().unwrap().trim_end_matches('s').parse().unwrap()
}

#[test]
fn a_spent_budget_stays_denied_with_its_true_retry_time_when_redis_is_gone() {
    for mode in MODES {
        let mut redis = Redis::start();
        let variables = [("PENSTOCK_DENIAL_CACHE_SIZE", "0")];
        let server = mode.start_with(&redis.url(), &a_rule_for_each_algorithm(3), &variables);
        let started = now();
        let told = ALGORITHMS.map(|key| {
            // One has only taken its last unit, and the other has been denied.
            assert_eq!(server.admitted(&format!("{key}=emptied"), 3), 3);
            assert_eq!(server.admitted(key, 3), 3);
            retry_seconds(&server, key)
        });
        redis.process.kill();
        server.await_metric("penstock_store_up", 0.0);
        for (key, told) in ALGORITHMS.into_iter().zip(told) {
            assert_eq!(server.admitted(&format!("{key}=other"), 5), 5, "{key}");
            // A permit may be freed at any moment, so its denial promises only a second.
            if key != "concurrency" {
                let remembered = retry_seconds(&server, key);
                let passed = started.elapsed().as_secs_f64();
                assert!(
                    (told - passed..=told).contains(&remembered),
                    "{key}: {told}, {remembered}"
                );
                assert_eq!(server.admitted(&format!("{key}=emptied"), 5), 0, "{key}");
            }
        }
    }
}

#[test]
fn what_a_window_admitted_without_redis_is_charged_to_that_window_only() {
    for mode in MODES {
        longer_and_longer(Duration::from_secs(2)).find(|&period| outage_is_charged(mode, period));
    }
}

/// False if the steps did not fit in their windows.
fn outage_is_charged(mode: Mode, period: Duration) -> bool {
    let rules = format!(
        "{}- {{ key: brief, rate_limit: {{ algorithm: fixed_window, limit: 50, per: {}s }} }}",
        a_rule_for_each_algorithm(5),
        period.as_secs()
    );
    let redis = Redis::start();
    let window = || redis.run::<Vec<u64>>("TIME")[0] / period.as_secs();
    let link = Proxy::start(redis.port);
    let (server, witness) = (mode.start(&link.url(), &rules), mode.start(&redis.url(), &rules));
    link.point_at(None);
    link.cut();
    server.await_metric("penstock_store_up", 0.0);
    eventually("every thread has noticed", || {
        (redis.info::<u32>("connected_clients") <= 4).then_some(())
    });
    let windows = ["classic", "fixed_window", "sliding_counter"];
    assert_eq!(windows.map(|key| server.admitted(key, 3)), [3; 3]);
    assert_eq!(server.admitted("brief", 7), 7);
    let first = window();
    let second = eventually("a window ends", || Some(window()).filter(|&now| now > first));
    assert_eq!(server.admitted("brief", 2), 2);

    link.point_at(Some(redis.port));
    eventually("it is charged", || (windows.map(|key| witness.left(key)) == [2; 3]).then_some(()));
    let left =
        eventually("it is back", || Some(server.check("brief*0")).filter(|one| !one.degraded));
    let fitted = window() == second;
    // The replica's reading of Redis's clock lags by a reply's way back, so the last two calls may
    // count as the first window's too.
    assert!(!fitted || left.remaining[0] >= 48, "{left:?}");
    fitted
}

const LOGS: usize = 200;
const IN_FLIGHT: usize = 4_096;

/// Keeps [`IN_FLIGHT`] calls open, and gives the log and the time of each admission.
async fn flood(clients: &[PatientGrpc], calls_each: usize) -> Vec<(usize, Instant)> {
    let caller = async |number: usize| {
        let mut admitted = Vec::new();
        for _ in 0..calls_each {
            let (client, log) = (&clients[number % clients.len()], fastrand::usize(..LOGS));
            let began = now();
            if client.ask(&format!("k={log}"), Duration::from_millis(20)).await.is_allowed() {
                admitted.push((log, began));
            }
        }
        admitted
    };
    join_all((0..IN_FLIGHT).map(caller)).await.concat()
}

#[tokio::test]
async fn a_flood_does_not_reopen_spent_logs() {
    let rules = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 20, per: 1h } }";
    let redis = Redis::start();
    let servers = MODES.map(|mode| mode.start(&redis.url(), rules));
    let addresses = servers.iter().cycle().take(8).map(|server| server.address("grpc"));
    let clients = join_all(addresses.map(PatientGrpc::connect)).await;

    let mut admitted = flood(&clients, if is_strict() { 50 } else { 2 }).await;
    admitted.sort_unstable();
    let lateness = |log: &[(usize, Instant)]| Some(log.last()?.1 - log.get(19)?.1);
    let latest = admitted.chunk_by(|a, b| a.0 == b.0).filter_map(lateness).max().unwrap();
    eprintln!(
        "{} admitted for {}, the last {latest:?} after its budget",
        admitted.len(),
        20 * LOGS
    );
    assert!(!is_strict() || latest < Duration::from_secs(1));

    // However slow the machine, each replica has then had a verdict on each spent log.
    for server in &servers {
        let client = server.grpc().await;
        let spend = async |log| while client.enforcing(&format!("k={log}")).await.is_allowed() {};
        join_all((0..LOGS).map(spend)).await;
    }
    assert_eq!(flood(&clients, 1).await, []);
}
