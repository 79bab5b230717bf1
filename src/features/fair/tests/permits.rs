//! Fair shares of a concurrency limit, on memory and on three replicas of one Redis.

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

const SIZES: [u64; 5] = [10, 20, 50, 200, 1_000];
/// Each set of weights has tenants that are far apart, and the longer one has ties too.
const WEIGHTS: [&[u64]; 2] = [&[1, 10], &[1, 1, 2, 5, 10]];
/// How long the mean call takes, which is one turnover of the pool.
const CALL: Micros = 200 * MILLISECOND;

/// The tenant `k=N` has the weight at index `N`. Any other has weight 1.
async fn pool(size: u64, weights: &[u64]) -> [Mesh; 2] {
    let limit = format!("algorithm: concurrency, limit: {size}, hold: 1m, budget: p, fair: k");
    let rule = |(index, weight)| {
        format!("- {{ key: k, value: '{index}', rate_limit: {{ {limit}, weight: {weight} }} }}\n")
    };
    let weighted: String = weights.iter().enumerate().map(rule).collect();
    Mesh::both(&format!("{weighted}- {{ key: k, rate_limit: {{ {limit} }} }}")).await
}

/// Each tenant must be within one permit or 8% of its due, and 90% of the pool must be in use.
#[track_caller]
fn assert_fair(mesh: &Mesh, size: u64, weights: &[u64], held: &[f64]) {
    let (size, total) = (size as f64, weights.iter().sum::<u64>() as f64);
    let used = held.iter().sum::<f64>() / size;
    let report = format!("{size} slots on {}, {weights:?}: {held:.2?}, {used:.3} used", mesh.store);
    eprintln!("{report}");
    for (&weight, held) in weights.iter().zip(held) {
        let due = size * weight as f64 / total;
        assert!((held - due).abs() <= f64::max(1.0, 0.08 * due), "{due:.2} is due: {report}");
    }
    assert!(used >= 0.9, "{report}");
}

/// Each tenant asks at random, for three times the whole pool. Returns what each holds on average.
async fn held_under_random_calls(mesh: &Mesh, size: u64, tenants: usize) -> Vec<f64> {
    let (rng, mean_gap) = (&mut Rng::with_seed(size), CALL as f64 / (3 * size) as f64);
    let from = mesh.now() + 2 * CALL;
    let until = from + (1_000 / size).max(3) * CALL;
    let calls: Vec<_> = (0..tenants).map(|tenant| request(&format!("k={tenant}"))).collect();
    let first = |tenant| Reverse((mesh.now() + gap(rng, mean_gap), tenant, None::<String>));
    let mut events: BinaryHeap<_> = (0..tenants).map(first).collect();
    let mut held = vec![0.0; tenants];
    while let Some(Reverse((at, tenant, ending))) = events.pop().filter(|event| event.0.0 < until) {
        mesh.set_time(at);
        if let Some(id) = ending {
            mesh.settle(&id, Actual::default()).await;
            continue;
        }
        if let Some(id) = mesh.ask(&calls[tenant]).await {
            let end = at + rng.u64(CALL / 2..CALL * 3 / 2);
            let measured = end.min(until).saturating_sub(at.max(from));
            held[tenant] += measured as f64 / (until - from) as f64;
            events.push(Reverse((end, tenant, Some(id))));
        }
        events.push(Reverse((at + gap(rng, mean_gap), tenant, None)));
    }
    held
}

async fn random_calls_get_fair_shares(weights: &[u64]) {
    for size in SIZES {
        for mesh in pool(size, weights).await {
            let held = held_under_random_calls(&mesh, size, weights.len()).await;
            assert_fair(&mesh, size, weights, &held);
        }
    }
}

#[tokio::test]
async fn two_greedy_tenants_get_their_shares_of_any_pool() {
    random_calls_get_fair_shares(WEIGHTS[0]).await;
}

#[tokio::test]
async fn five_greedy_tenants_get_their_shares_of_any_pool() {
    random_calls_get_fair_shares(WEIGHTS[1]).await;
}

/// Tenants that take turns in a fixed order. Each asks until it is denied.
struct Turns<'m> {
    mesh: &'m Mesh,
    /// Oldest first, each with its tenant.
    open: VecDeque<(usize, String)>,
}

impl Turns<'_> {
    /// Frees the oldest permits, and gives each of the first `tenants` a turn. Returns what each then holds.
    async fn round(&mut self, freed: u64, tenants: usize) -> Vec<f64> {
        self.mesh.pass(MILLISECOND);
        let freed = self.open.len().min(freed as usize);
        self.mesh.settle_all(self.open.drain(..freed).map(|(_, id)| id)).await;
        for tenant in 0..tenants {
            let taken = self.mesh.take_all(&format!("k={tenant}")).await;
            self.open.extend(taken.into_iter().map(|id| (tenant, id)));
        }
        let held = |tenant| self.open.iter().filter(|(own, _)| *own == tenant).count() as f64;
        (0..tenants).map(held).collect()
    }
}

#[tokio::test]
async fn a_lone_tenant_takes_a_whole_pool_and_a_newcomer_has_its_share_after_two_turnovers() {
    for (size, is_freed_at_once) in SIZES.into_iter().flat_map(|size| [(size, false), (size, true)])
    {
        for mesh in pool(size, &[]).await {
            let mut turns = Turns { mesh: &mesh, open: VecDeque::new() };
            assert_eq!(turns.round(0, 1).await, [size as f64]);
            let (mut held, step) =
                (turns.round(0, 2).await, if is_freed_at_once { size } else { 1 });
            for _ in 0..2 * size / step {
                held = turns.round(step, 2).await;
            }
            assert_fair(&mesh, size, &[1, 1], &held);
        }
    }
}

#[tokio::test]
async fn tenants_that_always_ask_in_the_same_order_get_their_shares() {
    for (size, weights) in SIZES.into_iter().flat_map(|size| WEIGHTS.map(|own| (size, own))) {
        for mesh in pool(size, weights).await {
            let mut turns = Turns { mesh: &mesh, open: VecDeque::new() };
            let (step, mut mean) = (size / 10, vec![0.0; weights.len()]);
            let rounds = 10 * (200 / size).max(1);
            for round in 0..=20 + rounds {
                let held = turns.round(step * round.min(1), weights.len()).await;
                for (mean, held) in mean.iter_mut().zip(held).filter(|_| round > 20) {
                    *mean += held / rounds as f64;
                }
            }
            assert_fair(&mesh, size, weights, &mean);
        }
    }
}

#[tokio::test]
async fn weights_of_three_to_one_divide_ten_slots() {
    for mesh in pool(10, &[3, 1]).await {
        let mut turns = Turns { mesh: &mesh, open: VecDeque::new() };
        for round in 0..120 {
            let held = turns.round(round.min(1), 2).await;
            assert!(round < 20 || held == [7.0, 3.0] || held == [8.0, 2.0], "{held:?}");
        }
    }
}

#[tokio::test]
async fn a_newcomer_that_asks_second_for_each_freed_slot_gets_half_of_them() {
    for mesh in pool(20, &[]).await {
        let mut open: VecDeque<_> = mesh.take_all("k=old").await.into();
        let (mut newcomer_got, calls) = (0, [request("k=old"), request("k=new")]);
        assert_eq!((open.len(), mesh.ask(&calls[1]).await), (20, None));
        for _ in 0..150 {
            mesh.pass(50 * MILLISECOND);
            mesh.settle_all(open.pop_front()).await;
            open.extend(mesh.ask(&calls[0]).await);
            open.extend(mesh.ask(&calls[1]).await.inspect(|_| newcomer_got += 1));
        }
        assert!((70..=80).contains(&newcomer_got) && open.len() >= 19, "{newcomer_got}");
    }
}

#[tokio::test]
async fn a_tenant_that_stops_asking_holds_nothing_back_after_three_seconds() {
    for size in SIZES {
        for mesh in pool(size, &[]).await {
            let all = mesh.take_all("k=stays").await;
            for _ in 0..size {
                assert_eq!(mesh.ask(&request("k=leaves")).await, None);
            }
            mesh.settle_all(all).await;
            mesh.pass(3 * SECOND - 1);
            let half = mesh.take_all("k=stays").await.len() as u64;
            mesh.pass(1);
            let rest = mesh.take_all("k=stays").await.len() as u64;
            assert!(half <= size / 2 && half + rest == size, "{half} and {rest} of {size}");
        }
    }
}

#[tokio::test]
async fn one_denial_keeps_only_a_few_slots_back_and_a_read_keeps_none() {
    for mesh in pool(200, &[]).await {
        let all = mesh.take_all("k=busy").await;
        for _ in 0..50 {
            assert_eq!(mesh.ask(&request("k=reader*0")).await, None);
            mesh.limit_of("k=explained").await;
        }
        mesh.settle_all(all).await;
        let all = mesh.take_all("k=busy").await;
        assert_eq!((all.len(), mesh.ask(&request("k=modest")).await), (200, None));
        mesh.settle_all(all).await;
        assert_eq!(mesh.take_all("k=busy").await.len(), 194);
    }
}

#[tokio::test]
async fn a_claim_under_a_smaller_limit_keeps_nothing_from_a_larger_one() {
    let rule = |key, limit| {
        format!(
            "- {{ key: {key}, descriptors: [{{ key: k, rate_limit: \
             {{ algorithm: concurrency, limit: {limit}, hold: 1m, budget: p, by: [], fair: k }} }}] }}\n"
        )
    };
    for mesh in Mesh::both(&(rule("live", 20) + &rule("batch", 12))).await {
        let first = mesh.take_all("batch,k=a").await;
        for _ in 0..20 {
            assert_eq!(mesh.ask(&request("batch,k=b")).await, None);
        }
        assert_eq!((first.len(), mesh.take_all("live,k=c").await.len()), (12, 8));
    }
}

#[tokio::test]
async fn a_tenant_that_retries_each_second_gets_its_turn_at_a_single_slot() {
    for mesh in pool(1, &[]).await {
        let (calls, mut admitted) = ([request("k=eager"), request("k=patient")], [0, 0]);
        let mut open = None::<(u64, String)>;
        for tick in 0..1_200 {
            mesh.pass(100 * MILLISECOND);
            mesh.settle_all(open.take_if(|(end, _)| *end == tick).map(|(_, id)| id)).await;
            for tenant in [0, 1].into_iter().filter(|&tenant| tenant == 0 || tick % 10 == 0) {
                if let Some(id) = mesh.ask(&calls[tenant]).await {
                    admitted[tenant] += 1;
                    open = Some((tick + 14, id));
                }
            }
        }
        assert!(admitted.iter().all(|count| (35..=45).contains(count)), "{admitted:?}");
    }
}

#[tokio::test]
async fn a_light_tenant_gets_turns_though_heavier_ones_could_fill_the_pool() {
    for mesh in pool(1, &[2, 2, 1]).await {
        let (mut turns, mut served) = (Turns { mesh: &mesh, open: VecDeque::new() }, 0.0);
        for round in 0..320 {
            mesh.pass(CALL);
            served += turns.round(round.min(1), 3).await[2];
        }
        assert!(served >= 15.0, "{served} of 320 on {}", mesh.store);
    }
}
