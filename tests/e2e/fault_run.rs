//! Two replicas under load while things break at random. `FAULT_SECONDS` and `FAULT_SEED` set the run.

use std::{collections::HashMap, sync::Arc};

use fastrand::Rng;
use parking_lot::Mutex;

use crate::support::{
    load::{Load, Record, pass_seconds},
    penstock::Penstock,
    process::{Signal, is_strict, now},
    proxy::Proxy,
    redis::Redis,
};

const BUDGET: usize = 50;
const CALLS_PER_BUDGET: u64 = 150;

/// `call` is a tally with a budget for each call. `filler` only makes each version differ.
fn rules(version: u32) -> String {
    let closed = "on_store_failure: closed, per: 365d";
    format!(
        "- {{ key: log, rate_limit: {{ algorithm: sliding_log, limit: {BUDGET}, {closed} }} }}\n\
         - {{ key: bucket, rate_limit: {{ algorithm: token_bucket, limit: {BUDGET}, {closed} }} }}\n\
         - {{ key: call, rate_limit: {{ algorithm: token_bucket, limit: 9, charge: always, {closed} }} }}\n\
         - {{ key: filler, rate_limit: {{ unit: day, requests_per_unit: {version} }} }}"
    )
}

fn budget_of(number: u64) -> String {
    let index = number / CALLS_PER_BUDGET;
    format!("{}={index}", ["log", "bucket"][index as usize % 2])
}

/// The others can meet the denial cache.
fn is_tallied(number: u64) -> bool {
    !number.is_multiple_of(3)
}

fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

#[tokio::test]
async fn faults_never_break_a_closed_budget_charge_twice_or_lose_a_call() {
    let (seconds, seed) = (setting("FAULT_SECONDS", 20), setting("FAULT_SEED", 1));
    let (redis, rng) = (Redis::start(), &mut Rng::with_seed(seed));
    let proxy = Proxy::start(redis.port);
    let flags = ["--redis", &proxy.url(), "--store-timeout", "250ms", "--denial-log-rate", "0"];
    let mut servers = [(); 2].map(|()| Penstock::start(&rules(0), &flags));
    let addresses =
        Arc::new(Mutex::new(servers.each_ref().map(|one| one.address("grpc").to_owned())));
    let own = addresses.clone();
    let load = Load::routed(None, move |number| {
        let tally = if is_tallied(number) { format!(" call={number}") } else { String::new() };
        (own.lock()[number as usize % 2].clone(), budget_of(number) + &tally)
    });

    // One fault that is sure to bite, and one budget that is sure to be spent, whatever the seed.
    redis.process.signal(Signal::STOP);
    load.await_answers("a fault bites", |records| !records.iter().all(Record::is_exact));
    redis.process.signal(Signal::CONT);
    load.await_answers("a budget is spent", |records| {
        admitted_by_budget(records).values().any(|&admitted| admitted >= BUDGET)
    });

    let (started, mut faults) = (now(), [0; 5]);
    while started.elapsed().as_secs() < seconds {
        pass_seconds(rng.f64() * 0.8);
        let (fault, which) = (rng.usize(..5), rng.usize(..2));
        faults[fault] += 1;
        match fault {
            0 => {
                redis.process.signal(Signal::STOP);
                pass_seconds(rng.f64() * 0.7);
                redis.process.signal(Signal::CONT);
            }
            1 => proxy.cut(),
            2 => redis.run("SCRIPT FLUSH"),
            3 => servers[which].rewrite(&rules(rng.u32(..))),
            _ => {
                let mut old =
                    std::mem::replace(&mut servers[which], Penstock::start(&rules(0), &flags));
                addresses.lock()[which] = servers[which].address("grpc").to_owned();
                // As a balancer would, before the replica stops listening.
                load.await_calls(0);
                old.stop();
            }
        }
        // Not after each, so that faults also fall on a replica that is still recovering.
        if faults.iter().sum::<u32>().is_multiple_of(4) {
            await_recovery(&load);
        }
    }
    await_recovery(&load);
    let records = load.finish();
    let exact = records.iter().filter(|record| record.is_exact()).count();
    eprintln!("seed {seed}: {} calls, {exact} decided by Redis", records.len());
    eprintln!("pauses, cuts, flushes, reloads, restarts: {faults:?}");
    assert!(!is_strict() || 2 * exact > records.len(), "Redis must decide most calls");
    check_history(&records, &Penstock::start(&rules(0), &["--redis", &redis.url()])).await;
}

fn await_recovery(load: &Load) {
    load.await_answers("Redis decides for both replicas", |records| {
        let decides =
            |replica| records.iter().any(|one| one.number % 2 == replica && one.is_exact());
        decides(0) && decides(1)
    });
}

fn admitted_by_budget(records: &[Record]) -> HashMap<String, usize> {
    let mut admitted = HashMap::new();
    for record in records {
        *admitted.entry(budget_of(record.number)).or_default() += usize::from(record.is_allowed());
    }
    admitted
}

async fn check_history(records: &[Record], reader: &Penstock) {
    for record in records {
        assert!(record.answer.is_ok(), "call {} got {:?}", record.number, record.answer);
    }
    let admitted = admitted_by_budget(records);
    eprintln!(
        "{} of {} budgets were spent to the last",
        admitted.values().filter(|&&n| n == BUDGET).count(),
        admitted.len()
    );
    assert_eq!(admitted.values().max(), Some(&BUDGET));

    let client = reader.grpc().await;
    let tallied: Vec<_> = records.iter().filter(|record| is_tallied(record.number)).collect();
    for records in tallied.chunks(1_000) {
        let reads: Vec<_> =
            records.iter().map(|record| format!("call={}*0", record.number)).collect();
        for (record, status) in
            records.iter().zip(client.enforcing(&reads.join(" ")).await.statuses)
        {
            let charges = 9 - status.limit_remaining;
            let expected = u32::from(record.is_exact())..=1;
            assert!(
                expected.contains(&charges),
                "call {} was charged {charges} times",
                record.number
            );
        }
    }
}
