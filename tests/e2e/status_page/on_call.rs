//! What on-call asks of the page. Envoy sends the traffic to one replica, and another serves the page.

use std::fs;

use regex::Regex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::*;
use crate::support::{
    envoy::Envoy,
    fleet::Cluster,
    postgres::Postgres,
    process::{eventually, replace_file},
    redis::Redis,
    upstream::Upstream,
};

const POLICY: &str = "\
domain: api
descriptors:
- { key: api_key, rate_limit: { name: monthly, algorithm: fixed_window, limit: 1000, per: 365d } }
- { key: user, rate_limit: { name: daily, algorithm: sliding_log, limit: 1000, per: 1d } }
- { key: account, rate_limit: { name: login, algorithm: sliding_log, limit: 1, per: 30m, block: 55m, on_store_failure: closed } }
- key: trial
  rate_limits:
  - { name: tight, algorithm: sliding_log, limit: 1, per: 30m, shadow_mode: true }
  - { name: loose, algorithm: sliding_log, limit: 3, per: 31m, shadow_mode: true }
- key: plan
  descriptors:
  - { key: org, rate_limit: &plan { name: plan, algorithm: fixed_window, limit: 1000, per: 365d, budget: b, by: [org], store: ledger } }
- { key: plan, value: pro, descriptors: [{ key: org, rate_limit: { <<: *plan, limit: 2000 } }] }
";

/// Each descriptor's keys. A key's value is the header `x-KEY`, with `-` for a space, and the cost is `x-cost`.
const DESCRIPTORS: [&[&str]; 6] =
    [&["api_key"], &["user"], &["account"], &[" account"], &["trial"], &["plan", "org"]];

struct Scene {
    browser: Browser,
    envoy: Envoy,
    page: Penstock,
    busy: Penstock,
    flags: [String; 2],
    files: TempDir,
    _servers: (Postgres, Upstream),
}

fn header_of(key: &str) -> String {
    format!("x-{}", key.replace([' ', '_'], "-"))
}

fn with_descriptors(config: String) -> String {
    let limits = DESCRIPTORS.map(|keys| {
        let action = |key: &&str| json!({ "request_headers": { "header_name": header_of(key), "descriptor_key": key } });
        json!({ "actions": Vec::from_iter(keys.iter().map(action)), "hits_addend": { "format": "%REQ(x-cost)%" } })
    });
    let per_route = json!({ "envoy.filters.http.ratelimit": {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute",
        "rate_limits": limits,
    }});
    let usual = Regex::new(r"(?s)rate_limits:\n.*?\n( +routes:)").unwrap();
    usual.replace(&config, format!("typed_per_filter_config: {per_route}\n$1")).into()
}

impl Scene {
    fn set(redis: &str) -> Self {
        let (files, postgres, upstream) =
            (TempDir::new().unwrap(), Postgres::start(), Upstream::start());
        let flags = [format!("--redis={redis}"), format!("--store=ledger={}", postgres.url())];
        let [page, busy] = ["page", "busy"].map(|name| Self::replica(&files, name, &flags));
        let envoy =
            Envoy::start_edited("envoy.yaml", busy.grpc_port(), &upstream, with_descriptors);
        let browser = open(&page);
        browser.shows("#badges", "2 replicas$");
        Self { browser, envoy, page, busy, flags, files, _servers: (postgres, upstream) }
    }

    fn replica(files: &TempDir, name: &str, flags: &[String; 2]) -> Penstock {
        let path = files.path().join(format!("{name}.yaml"));
        fs::write(&path, POLICY).unwrap();
        Penstock::serve(&path, &flags.each_ref().map(String::as_str))
    }

    /// Sends a request through Envoy, and gives its status.
    fn send(&self, descriptor: &str, cost: u64) -> u16 {
        let entries = descriptor.split(',').map(|entry| entry.split_once('=').unwrap());
        let headers = entries.map(|(key, value)| (header_of(key), value.to_owned()));
        let headers = Vec::from_iter(headers.chain([("x-cost".to_owned(), cost.to_string())]));
        let headers =
            Vec::from_iter(headers.iter().map(|(name, value)| (&**name, value.as_bytes())));
        self.envoy.get("/", &headers).status
    }

    fn decisions(&self, name: &str, result: &str, is_degraded: bool) -> f64 {
        let labels =
            format!(r#"domain="api",name="{name}",result="{result}",degraded="{is_degraded}""#);
        self.busy.metric(&format!("penstock_limit_decisions_total{{{labels}}}"))
    }

    fn await_absence(&self, card: &str, text: &str) {
        eventually(&format!("{card} lacks {text}"), || {
            (!self.browser.text(card).contains(text)).then_some(())
        });
    }

    fn two_shadows_on_one_rule_are_told_apart(&self) {
        assert_eq!([(); 4].map(|()| self.send("trial=a", 1)), [200; 4]);
        let counts = |name| {
            ["allowed", "denied", "waived"].map(|result| self.decisions(name, result, false))
        };
        assert_eq!([counts("tight"), counts("loose")], [[1.0, 0.0, 3.0], [3.0, 0.0, 1.0]]);
        self.browser.shows("#limits tbody", "^tight api 0 3 loose api 0 1$");
    }

    fn a_caller_near_a_quota_in_redis_is_listed_while_it_is(&self) {
        assert_eq!([self.send("api_key=hunter2", 900), self.send("api_key=other", 790)], [200; 2]);
        let row = "^api_key=#[0-9a-f]+ api · monthly 900 of 1,000 100 left [^=]*$";
        self.browser.shows("#usage tbody", row);
        self.browser.shows("#usage", "only once a running replica has seen a call");
        self.page.manage("override set api api_key=hunter2 --limit 1100").unwrap();
        self.browser.shows("#usage tbody", "900 of 1,100 200 left");
        self.page.manage("reset api api_key=hunter2").unwrap();
        self.browser.shows("#usage", "None is known");
    }

    fn a_click_explains_the_call_that_was_denied(&self) {
        let browser = &self.browser;
        assert_eq!([self.send("user=a", 900), self.send("user=a", 200)], [200, 429]);
        assert_eq!(self.send("user=b", 1), 200);
        browser.shows("#denied", "user=a");
        browser.shows("#busiest", "user=b");
        for card in ["denied", "busiest"] {
            browser.type_into("#cost", "7");
            browser.click(card, "user=a");
            browser.shows("#denial", "^Last denied .* by daily The call cost 200, and 100 was left. It was told to retry in 1 d");
            browser.shows(
                "#explanation",
                r"^Denied by daily: retry in (1 d|23 h 5\d min) .*denies a cost of 200",
            );
        }
        self.page.manage("reset api user=a").unwrap();
        browser.shows("#explanation .verdict.warn", "^Allowed at this moment$");
        let text = self.page.manage("explain api user=a").unwrap();
        assert!(
            text.starts_with("allowed\n") && text.contains(" ago by daily, at a cost of 200"),
            "{text}"
        );
        browser.type_into("#cost", "5000");
        browser.click("busiest", "user=b");
        browser.shows("#answer", "^Allowed As of .*999 of 1,000 left");
    }

    fn a_space_before_a_key_is_pointed_out(&self) {
        assert_eq!(self.send(" account=ada", 1), 200);
        self.browser.shows("#unmatched", r"\\x20account=ada");
        self.browser.click("unmatched", "account=ada");
        self.browser.shows("#explanation", "^No rule matches.* it has a space before `account`");
        let text = self.page.manage(r"explain api \x20account=ada").unwrap();
        assert!(text.contains("it has a space before `account`"), "{text}");
    }

    fn a_block_is_listed_until_it_is_reset(&self) {
        for account in ["account=quiet", "account=forgiven"] {
            assert_eq!([(); 2].map(|()| self.send(account, 1)), [200, 429]);
            self.browser.shows("#blocked", &format!(r"{account} api 1 5\d min"));
        }
        self.page.manage("reset api account=forgiven").unwrap();
        self.await_absence("#blocked", "forgiven");
        self.browser.shows("#blocked tbody", "^account=quiet [^=]*$");
    }

    fn an_owner_is_listed_again_when_its_override_has_gone(&self) {
        assert_eq!(self.send("plan=pro,org=acme", 1_799), 200);
        self.page.manage("override set api org=acme --name plan --limit 50000").unwrap();
        eventually("the busy replica has the override", || {
            self.busy
                .manage("explain api plan=pro,org=acme")
                .unwrap()
                .contains("overridden")
                .then_some(())
        });
        assert_eq!(self.send("plan=pro,org=acme", 1), 200);
        self.browser.shows("#overrides", "org=acme");
        assert!(!self.page.manage("usage api --above 80%").unwrap().contains("acme"));
        self.page.manage("override remove api org=acme --name plan").unwrap();
        self.browser.shows("#usage tbody", "org=acme api · plan 1,800 of 2,000 200 left");
        self.browser.click("usage", "org=acme");
        self.browser
            .shows("#explanation", r"^The limit depends .* Show the customer\. As of [^=]*$");
    }

    fn a_replica_in_trouble_is_named_with_the_cause(&self, nodes: &[Redis]) {
        let mut third = Self::replica(&self.files, "third", &self.flags);
        let (browser, name) = (&self.browser, format!(r"\S+:{}", third.grpc_port()));
        replace_file(&third.config, POLICY.replace("limit: 3,", "limit: 4,"));
        browser
            .shows("#alarms", &format!(r"2 different policies\. Policy \w+ is on {name}\. Policy"));
        replace_file(&third.config, POLICY.replace("key: user", "kye: user"));
        browser.shows(
            "#alarms",
            &format!(r"{name} is unwell\. Its last reload failed: \S*third.yaml:4: unknown key"),
        );
        assert!(self.page.manage("top").unwrap().contains("third.yaml:4: unknown key"));

        third.process.kill();
        browser.shows("#alarms", &format!(r"Silent: {name}\."));
        age_summary(nodes, third.grpc_port(), 30 * 60);
        browser.shows(
            "#alarms",
            &format!(r"1 replica is lost\. {name} was last heard from 30 min.* it was killed"),
        );
        browser.shows("#badges .warn", "^2 replicas, 1 lost$");
    }

    fn denials_in_an_outage_show(&self, nodes: &mut [Redis]) {
        nodes.iter_mut().for_each(|node| node.process.kill());
        let browser = open(&self.busy);
        eventually("`top` has a rate of denials", || {
            assert_eq!(self.send("account=new", 1), 429);
            let row = Regex::new(r"(?m)^ +0\.0 +([\d.]+) +0\.0 +([\d.]+) +api +account$").unwrap();
            let text = self.busy.manage("top").unwrap();
            row.captures(&text).filter(|found| found[1] == found[2] && &found[1] != "0.0").map(drop)
        });
        let degraded = self.decisions("login", "denied", true);
        assert_eq!((degraded > 0.0, self.decisions("login", "denied", false)), (true, 2.0));
        let row = format!(r"(?m)^ +{} +{degraded} +0 +api +login$", degraded + 2.0);
        let text = self.busy.manage("top").unwrap();
        assert!(Regex::new(&row).unwrap().is_match(&text), "{text}");
        browser.shows("#limits tbody", r"^login api [\d,]+ [\d,]+ without the store");
        browser.click("denied", "account=new");
        browser.shows("#answer", "^Last denied .* by login The store gave no answer.* Unknown");
    }
}

/// Makes a replica's summary as it will be after some seconds, and checks that Redis will still have it then.
fn age_summary(nodes: &[Redis], port: u16, seconds: u64) {
    let keys = nodes.iter().flat_map(|node| {
        node.run::<Vec<String>>("KEYS *:summary:*").into_iter().map(move |key| (node, key))
    });
    for (node, key) in keys {
        let mut summary: Json =
            serde_json::from_str(&node.run::<String>(&format!("GET {key}"))).unwrap();
        let replica = &mut summary["replica"];
        if replica["name"].as_str().unwrap().ends_with(&format!(":{port}")) {
            assert!(node.run::<u64>(&format!("TTL {key}")) > seconds);
            replica["writtenAt"] =
                (replica["writtenAt"].as_u64().unwrap() - seconds * 1_000_000).into();
            // A command here is split at its spaces.
            let text = summary.to_string().replace(' ', r"\u0020");
            node.run::<()>(&format!("SET {key} {text} KEEPTTL"));
        }
    }
}

fn the_page_tells_the_truth(url: &str, nodes: &mut [Redis]) {
    let scene = Scene::set(url);
    scene.two_shadows_on_one_rule_are_told_apart();
    scene.a_caller_near_a_quota_in_redis_is_listed_while_it_is();
    scene.a_click_explains_the_call_that_was_denied();
    scene.a_space_before_a_key_is_pointed_out();
    scene.a_block_is_listed_until_it_is_reset();
    scene.an_owner_is_listed_again_when_its_override_has_gone();
    scene.a_replica_in_trouble_is_named_with_the_cause(nodes);
    scene.denials_in_an_outage_show(nodes);
}

#[test]
fn on_a_single_redis() {
    let redis = Redis::start();
    the_page_tells_the_truth(&redis.url(), &mut [redis]);
}

#[test]
fn on_a_cluster() {
    let mut cluster = Cluster::start();
    the_page_tells_the_truth(&cluster.url(), &mut cluster.nodes);
}
