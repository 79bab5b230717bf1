//! `penstock override export` and `import`

use std::fs;

use tempfile::NamedTempFile;

use crate::support::penstock::Penstock;

const RULES: &str = "\
- { key: org, rate_limit: { algorithm: fixed_window, limit: 10, per: 1d } }
- { key: token, value: 'sk-*', redact: true, rate_limit: { algorithm: fixed_window, limit: 10, per: 1d } }";

fn line(org: usize, more: &str) -> String {
    format!(r#"{{"domain": "test", "entries": [{{"key": "org", "value": "{org}"}}], {more}}}"#)
        + "\n"
}

fn import(server: &Penstock, text: &str) -> Result<String, String> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    server.manage(&format!("override import {}", file.path().display()))
}

#[test]
fn what_is_exported_works_on_another_server_though_it_holds_no_secret() {
    let [first, second] = [(); 2].map(|()| Penstock::start(RULES, &[]));
    first.manage("override set test token=sk-hunter2 --limit 7 --ttl 30d").unwrap();
    let typed: String = (0..250).map(|org| line(org, r#""limit": 99"#)).collect();
    let typed = typed + &line(999, r#""limit": 1, "expires": "2020-01-01T00:00:00Z""#);
    assert_eq!(import(&first, &typed).unwrap(), "imported 250 overrides; 1 had expired\n");

    let exported = first.manage("override export").unwrap();
    assert!(exported.lines().count() == 251 && !exported.contains("hunter2"), "{exported}");
    import(&second, &format!("\u{feff}\n{exported}").replace('\n', "\r\n")).unwrap();
    assert_eq!(second.manage("override export").unwrap(), exported);
    assert_eq!(["token=sk-hunter2", "org=249", "org=999"].map(|own| second.left(own)), [7, 99, 10]);
}

#[test]
fn a_bad_line_is_named_and_nothing_is_imported() {
    let server = Penstock::start(RULES, &[]);
    let good: String = (0..150).map(|org| line(org, r#""limit": 99"#)).collect();
    for (bad, cause) in [
        (r#""limit": 1, "name": "other""#, ":151: `name` must be"),
        (r#""limt": 1"#, ":151: invalid JSON"),
    ] {
        let error = import(&server, &(good.clone() + &line(0, bad))).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(server.listed_overrides(), Some(Vec::new()));
}

#[test]
fn the_longest_overrides_are_imported_and_a_longer_line_is_named() {
    let [first, second] = [(); 2].map(|()| Penstock::start(RULES, &[]));
    // JSON takes six bytes for each of these characters.
    let value = r"\u0001".repeat(4000);
    let long =
        |org| line(org, r#""limit": 9"#).replace(r#""value": ""#, &format!(r#""value": "{value}"#));
    import(&first, &(0..101).map(long).collect::<String>()).unwrap();
    let exported = first.manage("override export").unwrap();
    assert_eq!(import(&second, &exported).unwrap(), "imported 101 overrides; 0 had expired\n");

    let error = import(&second, &(line(0, r#""limit": 9"#) + &" ".repeat(33 << 10))).unwrap_err();
    assert!(error.contains("line 2: a line has at most 32 KiB"), "{error}");
}
