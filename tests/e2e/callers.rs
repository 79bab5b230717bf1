//! One caller has one budget, however a real Envoy passes it on.

use std::fs;

use tempfile::NamedTempFile;

use crate::support::{envoy::Envoy, penstock::Penstock, process::output_of, upstream::Upstream};

/// Each call has the descriptors `ip` and `path`, from the request's headers.
struct Stage {
    envoy: Envoy,
    server: Penstock,
    _upstream: Upstream,
    _policy: NamedTempFile,
}

impl Stage {
    fn set(policy: &str) -> Self {
        let (file, upstream) = (NamedTempFile::new().unwrap(), Upstream::start());
        fs::write(&file, format!("domain: api\n{policy}")).unwrap();
        let server = Penstock::serve(file.path(), &[]);
        let envoy = Envoy::start_edited("envoy.yaml", server.grpc_port(), &upstream, |config| {
            config
                .replace(
                    "{ remote_address: {} }",
                    "{ request_headers: { header_name: x-client, descriptor_key: ip } }",
                )
                .replace(
                    "header_name: x-api-key, descriptor_key: api_key",
                    "header_name: ':path', descriptor_key: path",
                )
        });
        Self { envoy, server, _upstream: upstream, _policy: file }
    }

    fn is_served(&self, path: &str, client: &str) -> bool {
        self.envoy.get(path, &[("x-client", client.as_bytes())]).status == 200
    }

    fn served(&self, clients: impl Fn(u32) -> String) -> usize {
        (1..=10).filter(|&number| self.is_served("/", &clients(number))).count()
    }
}

const THREE: &str = "rate_limit: { algorithm: sliding_log, limit: 3, per: 1d";

#[test]
fn ports_and_neighbouring_addresses_share_a_budget_an_override_and_a_reset() {
    let stage = Stage::set(&format!(
        "keys: {{ ip: {{ type: address }} }}\ndescriptors: [{{ key: ip, {THREE} }} }}]"
    ));
    assert_eq!(stage.served(|port| format!("198.51.100.7:{port}")), 3);
    assert_eq!(stage.served(|host| format!("2001:db8::{host}")), 3);
    assert_eq!(stage.served(|number| format!("junk-{number}")), 3);
    stage.server.manage("reset api ip=[2001:db8::ffff]:80").unwrap();
    stage.server.manage("override set api ip=2001:db8::/64 --limit 5").unwrap();
    assert_eq!(stage.served(|host| format!("2001:db8::{host}")), 5);
}

#[test]
fn a_port_does_not_hide_an_address_from_a_cidr() {
    let stage = Stage::set(
        "descriptors: [{ key: ip, cidr: 203.0.113.0/24, rate_limit: { unit: day, requests_per_unit: 0 } }]",
    );
    let clients = ["203.0.113.9:40000", "[::ffff:203.0.113.9]:1", "203.0.114.9:40000"];
    assert_eq!(clients.map(|client| stage.is_served("/", client)), [false, false, true]);
}

#[test]
fn a_group_of_a_regex_owns_the_budget_for_all_its_paths() {
    let rule = format!(
        "{{ key: path, regex: '/projects/(?<project>[^/]+)/.*', {THREE}, by: [project] }} }}"
    );
    let stage = Stage::set(&format!("keys: {{ path: {{ type: path }} }}\ndescriptors: [{rule}]"));
    let served =
        |paths: [&str; 2]| paths.repeat(3).iter().filter(|path| stage.is_served(path, "c")).count();
    assert_eq!(served(["/projects/a/x", "/projects/%61/y?z"]), 3);
    assert_eq!(served(["/projects/b/x", "/projects/c/../b/x"]), 3);
}

#[test]
fn explain_suggests_keys_and_check_mentions_a_shadow() {
    let server = Penstock::start(
        "- { key: ip, shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 0 } }",
        &[],
    );
    let printed = |command: &str, value: &str, flag: &str, listener: &str| {
        let arguments = [command, "test", &format!("ip={value}"), flag, server.address(listener)];
        let output = output_of(crate::support::penstock::command().args(arguments));
        String::from_utf8(output.stdout).unwrap()
    };
    let explained = |value| printed("explain", value, "--admin-addr", "admin");
    for (value, owner) in [("198.51.100.7:80", "198.51.100.7"), ("2001:db8::1", "2001:db8::/64")] {
        let advice = format!("`keys: {{ ip: {{ type: address }} }}` makes them all {owner}\n");
        assert!(explained(value).ends_with(&advice), "{}", explained(value));
    }
    assert!(
        ["198.51.100.7", "10.0.0.0/8", "ada"].iter().all(|own| !explained(own).contains("keys"))
    );

    let checked = printed("check", "a", "--grpc-addr", "grpc");
    assert!(checked.starts_with("allowed, though a shadow limit would deny it\n"), "{checked}");
    assert!(checked.ends_with("denies (shadow)\n"), "{checked}");
}
