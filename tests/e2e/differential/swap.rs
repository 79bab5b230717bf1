//! A rolling update from the Go service to Penstock and back, under load, behind Envoy.

use std::{process::Command, sync::Arc};

use super::{go_command, penstock_command};
use crate::support::{
    client,
    drop_in::{DropIn, Launch},
    envoy::Envoy,
    load::Load,
    process::{Signal, eventually, free_port},
    redis::Redis,
    upstream::Upstream,
};

/// Each of so many keys in turn gets a burst of requests, so that budgets run out in every mix of pods.
const REQUESTS_A_KEY: u64 = 25;
const LIMIT: usize = 10;

fn swap_there_and_back(old: fn() -> Command) {
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let ports = [(); 4].map(|()| free_port());
    let start = |command: Command, port: u16| {
        let launch = Launch::new(&redis, &format!("GRPC_PORT={port}"));
        let policy = format!(
            "domain: api\ndescriptors:\n\
             - {{ key: api_key, rate_limit: {{ unit: year, requests_per_unit: {LIMIT} }} }}\n\
             - {{ key: remote_address, rate_limit: {{ unit: year, requests_per_unit: 1000000 }} }}"
        );
        launch.write("data/ratelimit/config/policy.yaml", &policy);
        super::start(launch, command)
    };
    let mut pods: Vec<DropIn> = ports[..2].iter().map(|&port| start(old(), port)).collect();
    let envoy = Envoy::with_endpoints(&ports[..2], &upstream);
    let address = Arc::new(envoy.address.clone());
    let load = Load::of(move |number| {
        let (address, key) = (address.clone(), number / REQUESTS_A_KEY);
        let ask =
            move || client::get(&address, "/", &[("x-api-key", key.to_string().as_bytes())]).status;
        async move { (key, tokio::task::spawn_blocking(ask).await.unwrap()) }
    });

    // As Kubernetes does it: a new pod joins the endpoints, an old one leaves them, and then it stops.
    for (turn, command) in
        [penstock_command(), penstock_command(), old(), old()].into_iter().enumerate()
    {
        pods.push(start(command, ports[(turn + 2) % ports.len()]));
        let ports_of = |pods: &[DropIn]| {
            pods.iter().map(|pod| pod.launch.port("GRPC_PORT")).collect::<Vec<_>>()
        };
        envoy.set_endpoints(&ports_of(&pods));
        load.await_calls(4 * REQUESTS_A_KEY);
        let mut leaving = pods.remove(0);
        envoy.set_endpoints(&ports_of(&pods));
        load.await_calls(REQUESTS_A_KEY);
        leaving.process.signal(Signal::TERM);
        leaving.process.wait();
        load.await_calls(4 * REQUESTS_A_KEY);
    }

    let records = load.finish();
    assert!(records.iter().all(|(_, status)| [200, 429].contains(status)));
    for key in 0..records.len() as u64 / REQUESTS_A_KEY {
        assert_eq!(
            records.iter().filter(|record| **record == (key, 200)).count(),
            LIMIT,
            "key {key}"
        );
    }
    // Denied calls are counted too, by both.
    let total = || {
        redis
            .run::<Vec<String>>("KEYS api_api_key_*")
            .iter()
            .map(|key| redis.run::<usize>(&format!("GET {key}")))
            .sum::<usize>()
    };
    eventually("Redis has every call", || (total() == records.len()).then_some(()));
    eprintln!("{} requests, of which {} were served", records.len(), upstream.served());
}

#[test]
#[ignore = "needs GO_RATELIMIT"]
fn a_swap_with_the_go_service_admits_exactly_the_limit() {
    swap_there_and_back(go_command);
}

#[test]
fn a_swap_between_drop_in_pods_admits_exactly_the_limit() {
    swap_there_and_back(penstock_command);
}
