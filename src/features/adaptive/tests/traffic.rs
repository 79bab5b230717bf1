//! Adaptive limits in front of modelled services, on memory and on three replicas of one Redis.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use fastrand::Rng;

use crate::{
    features::reservations::Actual,
    limiter::testing::{Mesh, gap, request},
    time::{MILLISECOND, Micros, SECOND},
};

/// The numbers of config/sharing.yaml.
const RULES: &str = "- { key: k, rate_limit: { algorithm: concurrency, limit: 200, hold: 1m, \
    adaptive: { min: 5, latency: 250ms } } }";
const TARGET: Micros = 250 * MILLISECOND;

/// What a service does with a call when all its workers are busy.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Excess {
    Queued,
    RefusedAtOnce,
    /// It takes a worker's time all the same, and then fails.
    Wasted,
}

#[derive(Clone, Copy, Debug)]
struct Traffic {
    workers: usize,
    /// The mean time that a call takes a worker.
    work: Micros,
    excess: Excess,
    /// How many workers the offered calls would keep busy.
    demand: f64,
    /// For each such call, so many others are answered in a millisecond.
    instants: f64,
    /// The share of the calls that fail whatever the load.
    errors: f64,
}

const OVERLOAD: Traffic = Traffic {
    workers: 12,
    work: TARGET / 4,
    excess: Excess::Queued,
    demand: 36.0,
    instants: 0.0,
    errors: 0.0,
};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    id: String,
    came_at: Micros,
    status: u32,
    takes_a_worker: bool,
}

/// What a stretch of traffic came to.
#[derive(Debug, Default)]
struct Fared {
    /// The calls that succeeded within a second, as a share of what the workers can do.
    goodput: f64,
    /// The mean for the calls that took a worker, in targets.
    latency: f64,
    lowest_limit: u64,
    last_limit: u64,
}

struct Service {
    mesh: Mesh,
    rng: Rng,
    ending: BinaryHeap<Reverse<(Micros, Call)>>,
    queue: VecDeque<Call>,
    busy: usize,
}

impl Service {
    async fn both() -> [Self; 2] {
        Mesh::both(RULES).await.map(|mesh| {
            let (ending, queue) = Default::default();
            Self { mesh, rng: Rng::with_seed(1), ending, queue, busy: 0 }
        })
    }

    async fn run(&mut self, traffic: Traffic, seconds: u64) -> Fared {
        let (call, end) = (request("k"), self.mesh.now() + seconds * SECOND);
        let mean_gap = traffic.work as f64 / traffic.demand / (1.0 + traffic.instants);
        let (mut latencies, mut limits) = (Vec::new(), Vec::new());
        let mut arrival = self.mesh.now() + gap(&mut self.rng, mean_gap);
        for tick in (self.mesh.now() + TARGET..=end).step_by(TARGET as usize) {
            while arrival < tick {
                latencies.extend(self.answer_until(arrival, traffic).await);
                if let Some(id) = self.mesh.ask(&call).await {
                    self.accept(id, traffic);
                }
                arrival += gap(&mut self.rng, mean_gap);
            }
            latencies.extend(self.answer_until(tick, traffic).await);
            limits.push(self.mesh.limit_of("k").await);
        }
        let capacity = (traffic.workers as u64 * seconds * SECOND / traffic.work) as f64;
        let fared = Fared {
            goodput: latencies.iter().filter(|&&own| own <= SECOND).count() as f64 / capacity,
            latency: latencies.iter().sum::<u64>() as f64
                / (TARGET * latencies.len() as u64) as f64,
            lowest_limit: *limits.iter().min().unwrap(),
            last_limit: *limits.last().unwrap(),
        };
        eprintln!("{}, {traffic:?}: {fared:.2?}", self.mesh.store);
        fared
    }

    fn accept(&mut self, id: String, traffic: Traffic) {
        let (now, is_full) = (self.mesh.now(), self.busy >= traffic.workers);
        let is_instant = self.rng.f64() * (1.0 + traffic.instants) >= 1.0;
        let is_excess = is_full && !is_instant && traffic.excess != Excess::Queued;
        let status = if is_excess || self.rng.f64() < traffic.errors { 503 } else { 200 };
        let takes_a_worker = !(is_instant || is_full && traffic.excess == Excess::RefusedAtOnce);
        let call = Call { id, came_at: now, status, takes_a_worker };
        if !takes_a_worker {
            self.ending.push(Reverse((now + MILLISECOND, call)));
        } else if is_full && traffic.excess == Excess::Queued {
            self.queue.push_back(call);
        } else {
            self.start(call, traffic);
        }
    }

    fn start(&mut self, call: Call, traffic: Traffic) {
        let end = self.mesh.now() + self.rng.u64(traffic.work / 2..=traffic.work * 3 / 2);
        self.busy += 1;
        self.ending.push(Reverse((end, call)));
    }

    /// Lets time pass. Returns the latencies of the calls that a worker has served.
    async fn answer_until(&mut self, time: Micros, traffic: Traffic) -> Vec<Micros> {
        let mut latencies = Vec::new();
        while self.ending.peek().is_some_and(|Reverse((end, _))| *end <= time) {
            let Reverse((end, call)) = self.ending.pop().unwrap();
            self.mesh.set_time(end);
            self.mesh.settle(&call.id, with_status(call.status)).await;
            self.busy -= usize::from(call.takes_a_worker);
            latencies
                .extend((call.takes_a_worker && call.status == 200).then(|| end - call.came_at));
            while self.busy < traffic.workers
                && let Some(next) = self.queue.pop_front()
            {
                self.start(next, traffic);
            }
        }
        self.mesh.set_time(time);
        latencies
    }
}

fn with_status(status: u32) -> Actual {
    Actual { status, ..Actual::default() }
}

async fn keeps_goodput(traffic: Traffic) -> [Fared; 2] {
    let mut all = Vec::new();
    for mut service in Service::both().await {
        service.run(traffic, 5).await;
        let fared = service.run(traffic, 12).await;
        assert!(fared.goodput >= 0.9 && fared.last_limit < 100, "{fared:?}");
        all.push(fared);
    }
    all.try_into().unwrap()
}

#[tokio::test]
async fn a_service_that_queues_keeps_its_goodput_and_its_latency() {
    for fared in keeps_goodput(OVERLOAD).await {
        assert!((0.9..1.1).contains(&fared.latency), "{fared:?}");
    }
}

#[tokio::test]
async fn two_instant_replies_for_each_slow_call_do_not_hide_an_overload() {
    for fared in keeps_goodput(Traffic { instants: 2.0, ..OVERLOAD }).await {
        assert!((0.9..1.1).contains(&fared.latency), "{fared:?}");
    }
}

#[tokio::test]
async fn a_service_that_refuses_the_excess_keeps_its_goodput() {
    let excess = Excess::RefusedAtOnce;
    keeps_goodput(Traffic { excess, workers: 50, work: TARGET / 2, demand: 150.0, ..OVERLOAD })
        .await;
}

#[tokio::test]
async fn a_service_that_the_excess_brings_down_keeps_its_goodput() {
    let excess = Excess::Wasted;
    keeps_goodput(Traffic { excess, workers: 50, work: TARGET / 2, demand: 150.0, ..OVERLOAD })
        .await;
}

#[tokio::test]
async fn five_percent_of_errors_at_any_load_leave_the_limit_near_its_ceiling() {
    for (work, demand, seconds) in [(5, 1.0, 10), (100, 100.0, 5), (100, 400.0, 5)] {
        let work = work * MILLISECOND;
        let traffic = Traffic { workers: 200, work, demand, errors: 0.05, ..OVERLOAD };
        for mut service in Service::both().await {
            assert!(service.run(traffic, seconds).await.lowest_limit >= 190);
        }
    }
}

#[tokio::test]
async fn after_an_overload_the_limit_is_back_within_thirty_seconds_however_light_the_traffic() {
    let failing = Traffic { workers: 2, excess: Excess::Wasted, demand: 100.0, ..OVERLOAD };
    let slow = Traffic { workers: 1, work: TARGET / 2, demand: 20.0, ..OVERLOAD };
    for (overload, demand) in [slow, failing]
        .into_iter()
        .flat_map(|overload| [1e-9, 0.01, 0.5, 4.0].map(|demand| (overload, demand)))
    {
        for mut service in Service::both().await {
            let seconds = if overload.excess == Excess::Queued { 12 } else { 2 };
            assert!(service.run(overload, seconds).await.last_limit <= 25);
            let light = Traffic { workers: 200, demand, ..OVERLOAD };
            assert!(service.run(light, 30).await.last_limit >= 160);
        }
    }
}

#[tokio::test]
async fn one_caller_s_errors_at_low_load_do_not_touch_the_limit() {
    let overloaded = Actual { overloaded: true, ..Actual::default() };
    for mesh in Mesh::both(RULES).await {
        for others in [0, 15] {
            for _ in 0..others {
                mesh.ask(&request("k")).await.unwrap();
            }
            for actual in [with_status(429), with_status(503), overloaded.clone()] {
                for _ in 0..140 {
                    let id = mesh.ask(&request("k")).await.unwrap();
                    mesh.pass(2 * MILLISECOND);
                    mesh.settle(&id, actual.clone()).await;
                }
                assert_eq!(mesh.limit_of("k").await, 200);
            }
        }
    }
}

#[tokio::test]
async fn slow_calls_lower_the_limit_though_each_comes_with_two_health_checks() {
    for at_once in [1, 40] {
        for mesh in Mesh::both(RULES).await {
            for _ in 0..10 {
                let mut slow = Vec::new();
                for _ in 0..at_once {
                    slow.extend(mesh.ask(&request("k")).await);
                    for _ in 0..2 {
                        let check = mesh.ask(&request("k")).await;
                        mesh.pass(MILLISECOND);
                        mesh.settle_all(check).await;
                    }
                }
                mesh.pass(600 * MILLISECOND);
                mesh.settle_all(slow).await;
            }
            let most = if at_once == 1 { 100 } else { 5 };
            assert!(mesh.limit_of("k").await <= most, "{}", mesh.limit_of("k").await);
        }
    }
}
