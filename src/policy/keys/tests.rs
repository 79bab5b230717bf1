//! Tests of how typed keys are declared and how they normalize values.

use std::net::{Ipv4Addr, Ipv6Addr};

use fastrand::Rng;

use crate::policy::{
    Entry, PolicySet,
    testing::{compile, damaged, fuzz},
};

const KEYS: &str = "domain: test
keys:
  ip: { type: address }
  far: { type: Address, v4: 24, v6: 128, hops: 2 }
  name: { type: caseless }
  path: { type: path }
  exact: { type: path, exact: true }
";

fn normalized(policy: &PolicySet, key: &'static str, value: impl Into<Vec<u8>>) -> Entry {
    let mut entries = [Entry::new(key.into(), value.into().into())];
    policy.domains()[0].keys.normalize(&mut entries);
    entries[0].clone()
}

fn some_of(rng: &mut Rng, parts: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| parts[rng.usize(..parts.len())]).collect()
}

#[test]
fn values_come_out_as_documented() {
    let policy = compile(KEYS).unwrap();
    for (key, given, value, matched) in [
        ("ip", "198.51.100.7:4000", "198.51.100.7", "198.51.100.7"),
        ("ip", "6.6.6.6, ::FFFF:198.51.100.7", "198.51.100.7", "198.51.100.7"),
        ("ip", "[2001:DB8:0::1%eth0]:80", "2001:db8::/64", "2001:db8::1"),
        ("ip", "2001:db8::/32", "2001:db8::/32", "2001:db8::/32"),
        ("ip", "10.evil", "unknown", "0.0.0.0"),
        ("ip", "", "unknown", "0.0.0.0"),
        ("far", "6.6.6.6, 198.51.100.7, 10.0.0.1", "198.51.100.0/24", "198.51.100.7"),
        ("far", "2001:db8::1", "2001:db8::1", "2001:db8::1"),
        ("name", " STRAßE\t", "strasse", "strasse"),
        ("name", "Ｅ\u{301}va", "éva", "éva"),
        ("name", "A\u{ad}d\u{200b}a\u{fe0f}\u{e0041}", "ada", "ada"),
        ("name", "\u{2060} e\u{34f}\u{301}va\u{3164}", "éva", "éva"),
        ("name", "ΟΔΟΣ ᾈ ㎒ İı", "οδοσ ἀι mhz i\u{307}ı", "οδοσ ἀι mhz i\u{307}ı"),
        ("path", "//A/./b/../%43%2f?x=/y#z", "/a/c", "/a/c"),
        ("path", "/a;v=1/b;next=%2Fc/", "/a/b", "/a/b"),
        ("path", "/x%2F..%2Fy/..;/Caf%c3%a9", "/caf%C3%A9", "/caf%C3%A9"),
        ("path", "/?a", "/", "/"),
        ("exact", "//A/./b/../%63%2f;v?x=/y#z", "/A/c%2F;v", "/A/c%2F;v"),
        ("exact", "/../a/%2E%2e/b/", "/b/", "/b/"),
        ("path", "/%%34%31", "/%2541", "/%2541"),
        ("other", " As It Came", " As It Came", " As It Came"),
    ] {
        let entry = normalized(&policy, key, given);
        assert_eq!(
            (&entry.value[..], entry.matched_value()),
            (value.as_bytes(), matched.as_bytes()),
            "{given}"
        );
    }
}

#[test]
fn an_ipv4_address_inside_ipv6_is_the_caller_only_if_the_caller_cannot_choose_it() {
    let policy = compile(KEYS).unwrap();
    for (given, caller) in [
        ("::198.51.100.7", "198.51.100.7"),
        ("::ffff:0:198.51.100.7", "198.51.100.7"),
        ("64:ff9b::198.51.100.7", "198.51.100.7"),
        ("64:ff9b:1:abc::198.51.100.8", "198.51.100.8"),
        ("2002:c633:6407::1", "198.51.100.7"),
        ("2002:c633:6407:ffff:0:5efe:203.0.113.9", "198.51.100.7"),
        ("2002:c633:6407:1::/64", "198.51.100.7"),
        // Teredo, through two servers and from two ports.
        ("2001:0:4136:e378:8000:63bf:3fff:fdd2", "192.0.2.45"),
        ("2001:0:cb00:7109:0:1:3fff:fdd2", "192.0.2.45"),
        // ISATAP.
        ("2001:db8::5efe:198.51.100.7", "2001:db8::/64"),
        ("2001:db8::200:5efe:198.51.100.8", "2001:db8::/64"),
        // Neighbours behind a translator with a /48, and private hosts behind two with a /96.
        ("64:ff9b:1:c633:64:700::", "64:ff9b:1:c633:64:700::"),
        ("64:ff9b:1:c633:64:800::", "64:ff9b:1:c633:64:800::"),
        ("64:ff9b:1:a::10.0.0.1", "64:ff9b:1:a::a00:1"),
        ("64:ff9b:1:b::10.0.0.1", "64:ff9b:1:b::a00:1"),
        // Tunnels to 10.0.0.1 and 127.0.0.1.
        ("2002:a00:1::1", "unknown"),
        ("2001:0:4136:e378:8000:63bf:80ff:fffe", "unknown"),
        ("::1", "::/64"),
    ] {
        assert_eq!(normalized(&policy, "ip", given).value, caller, "{given}");
    }
    assert_eq!(normalized(&policy, "far", "2002:c633:6407::1").value, "198.51.100.0/24");
    assert_eq!(normalized(&policy, "far", "2002:c633:6407::1").matched_value(), b"198.51.100.7");
}

#[test]
fn a_network_whose_callers_are_known_by_ipv4_is_warned_of() {
    for (network, warnings) in
        [("2002::/16", 1), ("64:ff9b::/96", 1), ("::/0", 0), ("2001:db8::/32", 0)]
    {
        let rule = format!("{{ key: ip, cidr: '{network}', rate_limit: {{ unlimited: true }} }}");
        let text =
            format!("domain: test\nkeys: {{ ip: {{ type: address }} }}\ndescriptors: [{rule}]");
        assert_eq!(compile(&text).unwrap().warnings.len(), warnings, "{network}");
    }
}

#[test]
fn normalizing_twice_changes_nothing() {
    let policy = compile(KEYS).unwrap();
    let address = [
        "2002:", "2001:0:", "64:ff9b:", "1", "1.2.3.4", ":", "::", "ffff", "[", "]", "%", "/", "8",
        ",", " ", ".",
    ];
    let name = [
        "A", "ß", "İ", "ǅ", "\u{345}", "\u{301}", "¨", "ﬃ", " ", "\u{a0}", "Σ", "㍿", "ᾈ",
        "\u{200d}",
    ];
    let path = ["/", ".", "..", "%", "2e", "2F", "34", "31", "a", "?", "é", ";", "A", "%2F", "\\"];
    let rng = &mut Rng::with_seed(1);
    for (key, parts) in [
        ("ip", &address[..]),
        ("far", &address),
        ("name", &name),
        ("path", &path),
        ("exact", &path),
    ] {
        for _ in 0..5_000 {
            let mut given = some_of(rng, parts, 8).into_bytes();
            given.extend((rng.u8(..16) == 0).then_some(0xff));
            let once = normalized(&policy, key, given.clone());
            assert_eq!(normalized(&policy, key, once.value.clone()).value, once.value, "{given:?}");
            let mut again = [once.clone()];
            policy.domains()[0].keys.normalize(&mut again);
            assert_eq!(again[0].matched_value(), once.matched_value(), "{given:?}");
        }
    }
}

#[test]
fn a_damaged_value_is_normalized_once_and_for_all() {
    let policy = compile(KEYS).unwrap();
    let samples = [
        ("ip", "[::ffff:198.51.100.7%1]:80"),
        ("ip", "2001:db8::/48"),
        ("far", "198.51.100.7:80, 2001:db8::1, 10.0.0.0/8"),
        ("ip", "2002:c633:6407:1::/64"),
        ("ip", "64:ff9b:1:c633:64:700::"),
        ("name", " Straße ᾈ"),
        ("exact", "/a//%2e%2E/./%41%2f/..?b"),
        ("path", "/a//%2e%2E/./%41%2f/..?b"),
    ];
    fuzz(|rng| {
        let (key, sample) = samples[rng.usize(..samples.len())];
        let given = damaged(rng, sample.as_bytes());
        let once = normalized(&policy, key, given.clone()).value;
        assert_eq!(normalized(&policy, key, once.clone()).value, once, "{}", given.escape_ascii());
    });
}

#[test]
fn every_spelling_of_a_caller_gives_one_value() {
    let (policy, rng) = (compile(KEYS).unwrap(), &mut Rng::with_seed(2));
    for _ in 0..1_000 {
        let (v4, port) = (Ipv4Addr::from(rng.u32(..)), rng.u16(..));
        let mapped = v4.to_ipv6_mapped();
        let network = u128::from(rng.u64(1..)) << 64;
        let mut host = || Ipv6Addr::from(network | u128::from(rng.u64(..)));
        let v6 = [
            format!("{}", host()),
            format!("[{}%1]:{port}", host()),
            format!("x, {}", host()).to_uppercase(),
        ];
        let name = format!("a{}z", some_of(rng, &["é", "ß", "k", "σ", "."], 6));
        let path = format!("/a{}", some_of(rng, &["/b", "c", "~", "-"], 6));
        for (key, spellings) in [
            (
                "ip",
                vec![
                    v4.to_string(),
                    format!("{v4}:{port}"),
                    format!("::1, {mapped}"),
                    format!("[{mapped}]:{port}"),
                ],
            ),
            ("ip", v6.into()),
            (
                "name",
                vec![
                    name.to_uppercase(),
                    format!(" {name}\n"),
                    name.replace('é', "E\u{301}").replace('k', "\u{212a}"),
                    name,
                ],
            ),
            (
                "path",
                vec![
                    format!("{path}?{port}"),
                    path.replace('/', "//x/.././"),
                    path.replace('~', "%7e").replace('b', "%62"),
                    path,
                ],
            ),
        ] {
            let values: Vec<_> =
                spellings.iter().map(|one| normalized(&policy, key, one.clone()).value).collect();
            assert!(
                values.iter().all(|value| *value == values[0] && value != "unknown"),
                "{spellings:?}: {values:?}"
            );
        }
    }
}

#[test]
fn rules_see_the_whole_address_and_their_own_values_respelt() {
    let rules = "descriptors:
- { key: ip, value: '2001:DB8::1', rate_limit: { unlimited: true } }
- { key: ip, cidr: '2001:db8::/127', rate_limit: { unlimited: true } }
- { key: ip, cidr: 0.0.0.0/0, rate_limit: { unlimited: true } }
- { key: name, value: 'Ada*', rate_limit: { unlimited: true } }
- { key: plain, cidr: 203.0.113.0/24, rate_limit: { unlimited: true } }
- { key: name, regex: 'BOT-[A-Z]+(ñ|(?u:É))?', rate_limit: { unlimited: true } }";
    let policy = compile(&format!("{KEYS}{rules}")).unwrap();
    for (key, value, rule) in [
        ("ip", "[2001:db8::1]:80", Some(0)),
        ("ip", "2001:db8::", Some(1)),
        ("ip", "2001:db8::2", None),
        ("ip", "junk", Some(2)),
        ("name", "ADAM", Some(3)),
        ("plain", "203.0.113.9:40000", Some(4)),
        ("name", "Bot-x", Some(5)),
        ("name", "Bot-xÑ", Some(5)),
        ("name", "Bot-xé", Some(5)),
    ] {
        let found = policy.find(&policy.domains()[0], &[normalized(&policy, key, value)]);
        assert_eq!(found.map(|rule| rule.id), rule, "{value}");
    }
}

#[test]
fn a_bad_declaration_gets_its_line_and_cause() {
    for (more, cause) in [
        ("  k: { type: adress }", "p.yaml:8: `type`"),
        ("  k: { type: address, v6: 129 }", "p.yaml:8: `v6` must be from 0 to 128"),
        ("  k: { type: address, hops: 0 }", "p.yaml:8: `hops` must be from 1"),
        ("  k: { type: path, v4: 8 }", "p.yaml:8: `v4` is only for"),
        ("  k: { type: address, exact: true }", "p.yaml:8: `exact` is only for `type: path`"),
        ("  k:", "p.yaml:8: the key \"k\" needs a `type`"),
        ("descriptors: [{ key: ip, value: home }]", "p.yaml:8: `keys` makes"),
        ("---\ndomain: test\nkeys: { ip: { type: path } }", "p.yaml:10: another document"),
    ] {
        let error = compile(&format!("{KEYS}{more}")).unwrap_err().to_string();
        assert!(error.starts_with(cause), "{error}");
    }
}

#[test]
fn a_declared_key_that_no_rule_has_is_warned_of() {
    let rules = "domain: test\ndescriptors: [{ key: ip, rate_limit: { unlimited: true } }]";
    let policy =
        compile(&format!("{rules}\nkeys: {{ ip: {{ type: address }}, IP: {{ type: address }} }}"))
            .unwrap();
    let causes: Vec<_> = policy.warnings.iter().map(|warning| &*warning.cause).collect();
    assert_eq!(
        causes,
        ["`keys` declares \"IP\", which no rule with a limit has: did you mean `ip`?"]
    );
}
