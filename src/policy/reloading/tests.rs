//! Timelines of a directory's files.

use super::*;

#[derive(Default)]
struct Server {
    last_good: LastGood,
}

fn file(domain: &str, key: &str, limit: u32) -> String {
    format!(
        "domain: {domain}\ndescriptors: [{{ key: {key}, rate_limit: {{ unit: day, requests_per_unit: {limit} }} }}]\n"
    )
}

impl Server {
    /// Returns the limits in force, as `domain:rule=limit`, and then the broken files.
    fn load(&mut self, files: &[(&str, &str)]) -> String {
        let read = |&(name, text): &(&str, &str)| {
            let name: Arc<str> = format!("root/{name}").into();
            match text {
                "unreadable" => Err(Origin { file: name, line: 0 }.problem("permission denied")),
                _ => Ok(Arc::new(Source { name, text: text.into() })),
            }
        };
        let files: Vec<_> = files.iter().map(read).collect();
        let check = |policy: &PolicySet| {
            policy.stores.first().map_or(Ok(()), |it| Err(it.origin.problem("no store")))
        };
        let root = Some(Path::new("root"));
        let loaded =
            Directory { files: &files, root, last_good: &self.last_good, check: &check }.load();
        let (policy, last_good) = loaded.policy.unwrap();
        self.last_good = last_good;
        let limit = |rule: &crate::policy::Rule| {
            format!("{}:{}={}", rule.domain, rule.label, rule.limits[0].rate.limit)
        };
        let limits: BTreeSet<_> = policy.rules.iter().map(limit).collect();
        let broken = loaded
            .broken
            .iter()
            .map(|file| format!("!{}", &file.problem.origin.file["root/".len()..]));
        limits.into_iter().chain(broken).collect::<Vec<_>>().join(" ")
    }
}

#[test]
fn however_a_file_breaks_its_domains_keep_their_limits_and_the_others_change() {
    let in_missing_store = file("a", "k", 9).replace("unit:", "store: nowhere, unit:");
    for (name, text) in [
        ("a/p.yaml", "domain: a\ndescriptors: ["),
        ("a/p.yaml", ""),
        ("a/p.yaml", "unreadable"),
        ("a", "unreadable"),
        ("a/p.yaml", "domain: a\ndescriptors: [{ key: k, policy: missing }]"),
        ("a/p.yaml", &in_missing_store),
        ("a/p.yaml", &file("b", "x", 9)),
        ("a/renamed.yaml", "\u{0}"),
        ("a/renamed.yaml", "domain: b\n["),
    ] {
        let mut server = Server::default();
        server.load(&[("a/p.yaml", &file("a", "k", 1)), ("b/p.yaml", &file("b", "k", 1))]);
        for limit in [2, 3] {
            let files = [(name, text), ("b/p.yaml", &file("b", "k", limit))];
            assert_eq!(server.load(&files), format!("a:k=1 b:k={limit} !{name}"), "{text:?}");
        }
        assert_eq!(server.load(&[("a/p.yaml", &file("a", "k", 4))]), "a:k=4");
    }
}

#[test]
fn a_domain_is_held_back_whole_and_a_file_holds_back_all_its_domains() {
    let (mut server, both) =
        (Server::default(), |limit| file("x", "j", limit) + "---\n" + &file("y", "j", limit));
    server.load(&[("a/both.yaml", &both(1)), ("a/x.yaml", &file("x", "k", 1))]);
    assert_eq!(
        server.load(&[("a/both.yaml", &both(2)), ("a/x.yaml", "[")]),
        "x:j=1 x:k=1 y:j=2 !a/x.yaml"
    );
    let half = both(3) + "refunds: perhaps";
    assert_eq!(
        server.load(&[("a/both.yaml", &half), ("a/x.yaml", &file("x", "k", 3))]),
        "x:j=1 x:k=1 y:j=2 !a/both.yaml"
    );
    // A rule that is being moved to a new file is not lost.
    let files = [("a/both.yaml", &*both(4)), ("a/new.yaml", &(file("x", "k", 4) + "["))];
    assert_eq!(server.load(&files), "x:j=1 x:k=1 y:j=4 !a/new.yaml");
}

#[test]
fn a_domain_stays_with_its_directory_until_that_lets_it_go() {
    let (mut server, claim) = (Server::default(), file("d", "j", 9));
    server.load(&[("z/p.yaml", &file("d", "k", 1))]);
    for name in ["a/p.yaml", "p.yaml"] {
        assert_eq!(
            server.load(&[(name, &claim), ("z/deep/p.yaml", &file("d", "k", 2))]),
            format!("d:k=2 !{name}")
        );
    }
    assert_eq!(
        server.load(&[("a/p.yaml", &claim), ("z/deep/p.yaml", "[")]),
        "d:k=2 !a/p.yaml !z/deep/p.yaml"
    );
    assert_eq!(server.load(&[("a/p.yaml", &claim)]), "d:j=9");
}

#[test]
fn every_broken_file_of_a_domain_is_reported_and_no_other() {
    let files = [
        ("a/1.yaml", "domain: d\npolicies: { p: { unit: fortnight, requests_per_unit: 1 } }"),
        ("a/2.yaml", "domain: d\ndescriptors: [{ key: k, policy: p }]"),
        ("a/3.yaml", "domain: d\ndescriptors: [{ key: j, rate_limit: { algorithm: gcra } }]"),
        ("a/4.yaml", "domain: d\nnonsense: 1"),
    ];
    assert_eq!(Server::default().load(&files), "!a/1.yaml !a/3.yaml !a/4.yaml");
}

#[test]
fn files_add_different_children_under_one_parent() {
    let under = |more: &str, child: &str| {
        let limit = "rate_limit: { unit: day, requests_per_unit: 1 }";
        format!(
            "domain: d\ndescriptors: [{{ key: p, {more} descriptors: [{{ key: q, descriptors: [{{ key: {child}, {limit} }}] }}] }}]"
        )
    };
    let own = "rate_limit: { unit: day, requests_per_unit: 5 }, denial: none,";
    let load = |first: &str, second: &str| {
        Server::default().load(&[("a/1.yaml", first), ("a/2.yaml", second)])
    };
    assert_eq!(load(&under("", "x"), &under(own, "y")), "d:p,q,x=1 d:p,q,y=1 d:p=5");
    assert_eq!(load(&under("", "x"), &under("", "x")), "!a/2.yaml");
    assert_eq!(load(&under(own, "x"), &under(own, "y")), "!a/2.yaml");

    let sources = [("1", under("", "x")), ("2", under(own, "y"))]
        .map(|(name, text)| Source { name: name.into(), text });
    let rules = PolicySet::compile(&sources).unwrap().rules;
    assert!(rules.iter().all(|rule| rule.denial == crate::policy::DenialBody::None));
}

#[test]
fn a_move_to_another_team_that_goes_wrong_loses_no_limit() {
    let (one, two) = (file("a", "j", 1), file("a", "k", 1));
    let (typo, lower) = (one.replace("unit", "unti"), file("a", "j", 0));
    let cases: [(&[(&str, &str)], &str); 5] = [
        (&[("b/1.yaml", &typo), ("b/2.yaml", &two)], "b/1.yaml"),
        (&[("b/other.yaml", &typo)], "b/other.yaml"),
        (&[("b/1.yaml", "domian: a"), ("b/2.yaml", &two)], "b/1.yaml"),
        (&[("a/2.yaml", &two), ("b/1.yaml", &one)], "b/1.yaml"),
        // The owner is renamed while another team's file names its domain.
        (&[("b/3.yaml", &lower), ("c/1.yaml", &(one.clone() + "---\n" + &two))], "c/1.yaml"),
    ];
    for (files, broken) in cases {
        let mut server = Server::default();
        server.load(&[("a/1.yaml", &one), ("a/2.yaml", &two)]);
        for _ in 0..2 {
            assert_eq!(server.load(files), format!("a:j=1 a:k=1 !{broken}"), "{files:?}");
        }
        assert_eq!(server.load(&[("b/1.yaml", &file("a", "j", 5))]), "a:j=5");
    }
}
