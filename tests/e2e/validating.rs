//! `penstock validate`, as a pipeline uses it.

use std::fs::{self, File};

use tempfile::TempDir;

use crate::support::{
    penstock::{Penstock, command, policy},
    process::replace_file,
};

const RULE: &str =
    "- { key: k, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d, budget: a } }";
const MANIFEST: &str = "\
apiVersion: v1
kind: Secret
data: { token: 'domain: no' }
---
---
apiVersion: v1
kind: ConfigMap
data:
  notes.txt: not a policy
  config.yaml: |
    domain: test
    descriptors:
      - key: k
        rate_limit: { unit: day, requests_per_unit: 1 }
";

/// Whether it passes, and all that it prints. `new.yaml` holds `text`, and `input` is its standard input.
fn validate(arguments: &str, text: &str, input: &str) -> (bool, String) {
    let files = TempDir::new().unwrap();
    fs::write(files.path().join("new.yaml"), text).unwrap();
    fs::write(files.path().join("input"), input).unwrap();
    let mut command = command();
    command.current_dir(&files).arg("validate").args(arguments.split(' '));
    let output = command.stdin(File::open(files.path().join("input")).unwrap()).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn a_config_maps_policy_is_checked_at_the_manifests_lines() {
    for saved in [MANIFEST.to_owned(), format!("\u{feff}{}", MANIFEST.replace('\n', "\r\n"))] {
        let passed = (true, "ok: 1 domain, 1 rule, 1 limit, 0 warnings\n".to_owned());
        assert_eq!(validate("-", "", &saved), passed);
        let (passes, text) = validate("new.yaml", &saved.replace("unit: day", "unit: dya"), "");
        assert!(!passes && text.contains("new.yaml:14: "), "{text}");
    }
    let (passes, text) = validate("new.yaml", &MANIFEST.replace("ConfigMap", "Other"), "");
    assert!(!passes && text.contains("no ConfigMap here holds a policy"), "{text}");
}

#[test]
fn a_renamed_budget_is_a_warning_that_strict_fails_on_and_a_reload_logs() {
    let (old, new) = (policy(RULE), policy(&RULE.replace("budget: a", "budget: b")));
    assert!(validate("new.yaml --against - --strict", &old, &old).0);
    for (flags, passes) in
        [("new.yaml --against -", true), ("new.yaml --against - --strict", false)]
    {
        let outcome = validate(flags, &new, &old);
        assert!(
            outcome.0 == passes && outcome.1.contains("new.yaml:3: the budgets of"),
            "{outcome:?}"
        );
    }
    let server = Penstock::start(RULE, &[]);
    replace_file(&server.config, new);
    assert_eq!(server.logged("the budgets of").len(), 1);
}

#[test]
fn a_change_that_removes_limits_fails_under_strict_until_it_is_accepted() {
    let old = format!("{}---\ndomain: other\ndescriptors:\n{RULE}\n", policy(RULE));
    let exempt = "- { key: k, regex: '.+', rate_limit: { unlimited: true } }\n---";
    let shadow = old.replacen("budget: a", "budget: a, shadow_mode: true", 1);
    for (old, new, warning, name) in [
        (&old, &policy(RULE), "stdin:5: the domain \"other\" is gone", "remove:other"),
        (&old, &old.replace("---", exempt), "new.yaml:4: \"k\" no longer limits", "remove:test/k"),
        (&shadow, &old, "new.yaml:3: the budgets of \"k\"", "restart:test/k"),
    ] {
        let gate = |more: &str| validate(&format!("new.yaml --against - --strict{more}"), new, old);
        let (passes, text) = gate("");
        assert!(!passes && text.contains(warning), "{text}");
        assert!(text.contains(&format!("add --accept {name}\n")), "{text}");
        let (passes, text) = gate(&format!(" --accept {name}"));
        assert!(passes && text.starts_with(&format!("accepted: {warning}")), "{text}");
        let (passes, text) = gate(&format!(" --accept {name} --accept remove:test/old"));
        assert!(!passes && text.contains("matches no change"), "{text}");
    }
}

#[test]
fn another_product_s_limits_are_recognised_in_the_error() {
    let limitador =
        "- namespace: api\n  max_value: 10\n  seconds: 60\n  conditions: []\n  variables: [user]\n";
    let gateway =
        "apiVersion: gateway.envoyproxy.io/v1alpha1\nkind: BackendTrafficPolicy\nspec: {}\n";
    let mistyped = "domain: api\ndescriptors:\n- key: k\n  rate_limit:\n    max_value: 10\n";
    for (text, words) in [
        (limitador, "this is a Limitador file"),
        (gateway, "this is an Envoy Gateway BackendTrafficPolicy"),
        (gateway.split_once('\n').unwrap().1, "this is an Envoy Gateway BackendTrafficPolicy"),
        (mistyped, "new.yaml:5"),
        ("domain: api\ndescriptors:\n\t- key: k\n", "this line has a tab"),
    ] {
        let (passes, said) = validate("new.yaml", text, "");
        assert!(!passes && said.contains(words), "{said}");
        assert_eq!(said.contains("Limitador"), text == limitador, "{said}");
    }
}
