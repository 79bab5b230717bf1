//! Three regions, each with its own Envoy, share budgets in a store that is 80 ms from each of them.

use std::{thread, time::Duration};

use super::Region;
use crate::support::{
    envoy::Envoy,
    penstock::{Penstock, policy},
    process::{eventually, is_strict},
    proxy::Proxy,
    redis::Redis,
    upstream::Upstream,
};

const ROUND_TRIP: Duration = Duration::from_millis(80);
const REGIONS: usize = 3;
const OVERDRAFT: usize = 20;

fn rules(limit: &str, on_failure: &str) -> String {
    format!(
        "- key: api_key
  rate_limit: {{ {limit}, store: world, lease: 50, overdraft: {OVERDRAFT}, on_store_failure: {on_failure} }}"
    )
}

struct Site {
    envoy: Envoy,
    region: Region,
    link: Proxy,
}

impl Site {
    fn status(&self, customer: &str) -> u16 {
        self.envoy.get("/", &[("x-api-key", customer.as_bytes())]).status
    }

    fn decisions(&self, result: &str) -> usize {
        let series = format!(
            r#"penstock_decisions_total{{domain="test",rule="api_key",result="{result}"}}"#
        );
        self.region.replica.metric(&series) as usize
    }
}

struct World {
    sites: [Site; REGIONS],
    store: Redis,
    _upstream: Upstream,
}

impl World {
    /// Each Envoy waits 20 ms for Penstock, and then answers 500.
    fn start(rules: &str) -> Self {
        let (store, upstream) = (Redis::start(), Upstream::start());
        let sites = [(); REGIONS].map(|()| {
            let link = Proxy::start(store.port);
            link.delay(ROUND_TRIP);
            let region = Region::start(&policy(rules), &link.url());
            Site {
                envoy: Envoy::start_hurried(region.replica.grpc_port(), &upstream),
                region,
                link,
            }
        });
        Self { sites, store, _upstream: upstream }
    }

    fn decisions(&self, result: &str) -> usize {
        self.sites.iter().map(|site| site.decisions(result)).sum()
    }

    /// Stops the regions, and starts a replica beside the store to read what they have charged.
    fn auditor(&mut self, rules: &str) -> Penstock {
        self.sites.iter_mut().for_each(|site| site.region.replica.stop());
        Penstock::start(rules, &["--store", &format!("world={}", self.store.url())])
    }
}

/// A busy machine can miss Envoy's 20 ms, whatever Penstock does. Such a request is sent again.
fn answer_in_time(site: &Site, customer: &str) -> u16 {
    eventually("Envoy is answered in time", || {
        let status = site.status(customer);
        assert!(status != 500 || !is_strict());
        (status != 500).then_some(status)
    })
}

#[test]
fn quiet_customers_are_admitted_at_once_and_charged_afterwards() {
    let rules = rules("algorithm: fixed_window, limit: 1000, per: 365d", "closed");
    let mut world = World::start(&rules);
    // Nothing reaches the store meanwhile, so no answer can have waited for it.
    world.sites.iter().for_each(|site| site.link.hold_back());
    let customers: Vec<_> = (0..50).map(|number| format!("c{number}")).collect();
    for (customer, site) in customers.iter().zip(world.sites.iter().cycle()) {
        assert_eq!(answer_in_time(site, customer), 200, "{customer}");
    }
    world.sites.iter().for_each(|site| site.link.let_through());
    assert_eq!(["denied", "degraded"].map(|result| world.decisions(result)), [0, 0]);

    let admitted = world.decisions("allowed") as u64;
    let auditor = world.auditor(&rules);
    let used = customers.iter().map(|customer| 1000 - auditor.left(&format!("api_key={customer}")));
    assert_eq!(used.sum::<u64>(), admitted);
}

#[test]
fn a_lightly_used_window_of_a_second_denies_nothing() {
    let world = World::start(&rules("algorithm: fixed_window, limit: 1000, per: 1s", "closed"));
    for site in world.sites.iter().cycle().take(200) {
        assert_eq!(answer_in_time(site, "k"), 200);
        thread::sleep(Duration::from_secs(1) / 50);
    }
    assert_eq!(["denied", "degraded"].map(|result| world.decisions(result)), [0, 0]);
}

#[test]
fn a_flood_passes_the_limit_by_no_more_than_the_overdrafts() {
    for algorithm in ["fixed_window", "token_bucket"] {
        let limit = 200;
        let rules = rules(&format!("algorithm: {algorithm}, limit: {limit}, per: 365d"), "closed");
        let world = World::start(&rules);
        let flood = |site: &Site| {
            let (mut served, mut denied_in_a_row) = (0, 0);
            // For longer than a replica remembers a denial or an empty lease.
            eventually("the budget stays spent", || {
                let statuses = [(); 3].map(|()| answer_in_time(site, "k"));
                served += statuses.iter().filter(|status| **status == 200).count();
                denied_in_a_row = if statuses == [429; 3] { denied_in_a_row + 1 } else { 0 };
                (denied_in_a_row == 150).then_some(served)
            })
        };
        let served: usize = thread::scope(|scope| {
            let floods = world.sites.each_ref().map(|site| scope.spawn(move || flood(site)));
            floods.into_iter().map(|flood| flood.join().unwrap()).sum()
        });
        let admitted = world.decisions("allowed");
        eprintln!("{algorithm}: {admitted} admitted and {served} served, of a limit of {limit}");
        assert!(served <= admitted);
        assert!((limit..=limit + REGIONS * OVERDRAFT).contains(&admitted), "{algorithm}");
        assert_eq!(world.decisions("degraded"), 0, "{algorithm}");
    }
}

#[test]
fn a_cut_link_gives_the_failure_answer() {
    for (on_failure, status) in [("closed", 429), ("open", 200)] {
        let world =
            World::start(&rules("algorithm: fixed_window, limit: 1000, per: 365d", on_failure));
        let [cut, other, _] = &world.sites;
        let await_store =
            |up| cut.region.replica.await_metric(r#"penstock_store_up{store="world"}"#, up);
        cut.link.point_at(None);
        cut.link.cut();
        await_store(0.0);
        // More than the overdraft, which plays no part in an outage.
        assert!((0..2 * OVERDRAFT).all(|_| answer_in_time(cut, "k") == status));
        assert!(cut.decisions("degraded") >= 2 * OVERDRAFT && cut.decisions("allowed") == 0);
        assert_eq!((answer_in_time(other, "k"), other.decisions("degraded")), (200, 0));

        cut.link.point_at(Some(world.store.port));
        await_store(1.0);
        eventually("it overdraws again", || {
            // Until the next heartbeat, a call waits for the store almost to its deadline.
            cut.status("new");
            (cut.decisions("allowed") > 0).then_some(())
        });
    }
}
