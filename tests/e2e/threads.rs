//! Worker threads are used as the load needs them.

use futures_util::future::join_all;

use crate::support::{client::admitted_across, penstock::Penstock, process::in_time, redis::Redis};

#[tokio::test]
async fn connections_move_to_a_second_thread_and_back_and_every_call_counts_once() {
    const LIMIT: u64 = 1_000_000_000;
    let rules = format!(
        "- {{ key: k, rate_limit: {{ algorithm: fixed_window, limit: {LIMIT}, per: 365d }} }}"
    );
    let redis = Redis::start();
    let server = Penstock::start(&rules, &["--redis", &redis.url(), "--min-threads", "1"]);
    let clients = join_all((0..4).map(|_| server.grpc())).await;
    // Descriptors that match no rule make work for the replica, and little for the test or for Redis.
    let heavy = format!("k=v {}", "other=v ".repeat(60));

    let mut admitted = 0;
    for (call, at_once, threads) in [(&*heavy, 400, 2.0), ("k=v", 1, 1.0)] {
        let calling = async {
            while server.metric("penstock_active_threads") != threads {
                admitted += admitted_across(&clients, call, at_once).await;
                tokio::time::sleep(std::time::Duration::from_millis(10)).await;
            }
        };
        in_time("the number of threads changes", calling).await;
        // Each connection moves when it next has traffic.
        admitted += admitted_across(&clients, call, 400).await;
    }
    assert_eq!(server.left("k=v"), LIMIT - admitted as u64);
}
