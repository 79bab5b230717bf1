//! Holds docs/openapi.yaml to the server.

use std::{collections::BTreeSet, fs, process::Command};

use regex::Regex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{client, penstock::Penstock, postgres::Postgres, process::output_of, project};

pub const METHODS: [&str; 5] = ["post", "get", "put", "patch", "delete"];

pub fn description() -> Json {
    let mut yaml: serde_yaml::Value =
        serde_yaml::from_slice(&fs::read(project("docs/openapi.yaml")).unwrap()).unwrap();
    yaml.apply_merge().unwrap();
    serde_json::to_value(yaml).unwrap()
}

#[test]
fn it_has_every_route_that_the_source_names() {
    let route = Regex::new(r#""(/v1/[a-z/]+|/json|/metrics|/healthcheck|/readyz)""#).unwrap();
    let source = ["http", "gate", "admin"]
        .map(|name| fs::read_to_string(project(&format!("src/api/{name}.rs"))).unwrap())
        .concat();
    let served: BTreeSet<_> =
        route.captures_iter(&source).map(|found| found[1].to_owned()).collect();
    let described = description()["paths"]
        .as_object()
        .unwrap()
        .keys()
        .map(|path| path.replace("{domain}", ""))
        .collect();
    assert_eq!(served, described);
}

/// With the example of each parameter that has one.
fn example_target(path: &str, item: &Json, operation: &Json) -> String {
    let parameters =
        [item, operation].into_iter().flat_map(|own| own["parameters"].as_array()).flatten();
    parameters.fold(format!("{path}?"), |target, own| {
        match (own["name"].as_str().unwrap(), own["example"].as_str()) {
            (name, Some(example)) if own["in"] == "path" => {
                target.replace(&format!("{{{name}}}"), example)
            }
            (name, Some(example)) => format!("{target}{name}={example}&"),
            (_, None) => target,
        }
    })
}

#[test]
fn each_example_gets_the_answer_described_and_no_other_method_is_served() {
    let (files, postgres, description) =
        (TempDir::new().unwrap(), Postgres::start(), description());
    fs::copy(project("config/starter.yaml"), files.path().join("api.yaml")).unwrap();
    let billing = "domain: billing\ndescriptors:\n- { key: k, rate_limit: { algorithm: fixed_window, limit: 1, per: 365d, hold: 1h, store: ledger } }";
    fs::write(files.path().join("billing.yaml"), billing).unwrap();
    let server = Penstock::serve(files.path(), &["--store", &format!("ledger={}", postgres.url())]);
    // Each message with its schema.
    let mut pairs = Vec::new();
    let mut expect = |response: &Json, reply: &client::Reply| {
        let content_type = reply
            .headers
            .get("content-type")
            .map(|own| own.to_str().unwrap().split(';').next().unwrap());
        let content = content_type
            .map(|name| response["content"].get(name).unwrap_or_else(|| panic!("{reply:?}")));
        pairs.extend(
            content.and_then(|own| own.get("schema")).map(|schema| (schema.clone(), reply.json())),
        );
    };
    let check = client::check_body("billing", "k=1").to_string();
    for status in ["200", "429"] {
        expect(
            &description["paths"]["/v1/check"]["post"]["responses"][status],
            &server.post("/v1/check", &check),
        );
    }
    let mut requests = Vec::new();
    for (path, item) in description["paths"].as_object().unwrap() {
        let address = server.address(if item["servers"].is_null() { "http" } else { "admin" });
        for method in METHODS {
            let (operation, body) =
                (&item[method], &item[method]["requestBody"]["content"]["application/json"]);
            let text = body.get("example").map(Json::to_string).unwrap_or_default();
            let reply = client::send(
                &method.to_uppercase(),
                address,
                &example_target(path, item, operation),
                &[("x-forwarded-uri", b"/")],
                &text,
            );
            assert_eq!(
                reply.status,
                if operation.is_null() { 405 } else { 200 },
                "{method} {path}: {reply:?}"
            );
            let refusal = &description["components"]["responses"]["Problem"];
            expect(
                if operation.is_null() { refusal } else { &operation["responses"]["200"] },
                &reply,
            );
            requests.extend(
                body.get("example").map(|example| (body["schema"].clone(), example.clone())),
            );
        }
    }

    let (schemas, messages): (Vec<_>, Vec<_>) = pairs.into_iter().chain(requests).unzip();
    let schema = json!({ "prefixItems": schemas, "components": description["components"] });
    fs::write(files.path().join("schema"), schema.to_string()).unwrap();
    fs::write(files.path().join("messages"), json!(messages).to_string()).unwrap();
    let mut validate = Command::new("python3");
    validate
        .current_dir(&files)
        .envs(std::env::var_os("CHECK_JSONSCHEMA_DIR").map(|dir| ("PYTHONPATH", dir)));
    let output =
        output_of(validate.args(["-m", "check_jsonschema", "--schemafile", "schema", "messages"]));
    assert!(output.status.success(), "{output:?}");
}
