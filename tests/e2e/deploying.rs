//! The files of deploy/, as far as they can be checked with no container engine and no cluster.

use std::{collections::BTreeSet, env, fs, net::TcpStream, path::Path, process::Command};

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{
    certificates::Authority,
    client,
    credentials::Credentials,
    envoy,
    penstock::{Penstock, command, policy},
    postgres::Postgres,
    process::{Process, eventually, free_port, output_of},
    project,
    redis::Redis,
};

const CHART: &str = "deploy/helm/penstock";

const EVERYTHING: &str = "\
    autoscaling.enabled=true,serviceMonitor.enabled=true,serviceMonitor.labels.team=edge,\
    prometheusRule.enabled=true,http.expose=true,admin.tokenSecret=a,podLabels.team=edge,\
    redis.url=rediss+cluster://a:1\\,b:2,redis.passwordSecret=b,redis.tls.caSecret=c,\
    redis.tls.clientSecret=d,redis.tls.serverName=redis,tls.secret=e,tls.clientCaSecret=f,\
    tls.clientSans={one,two},extraArgs={--shadow},bindAddress=[::],priorityClassName=high,\
    stores.ledger.urlSecret=g,stores.ledger.passwordSecret=h,stores.ledger.caSecret=i,\
    stores.ledger.clientSecret=j,stores.near.url=redis://near,admin.usersSecret=k,\
    teams.orders=l,http.tls=true,admin.tls=true,callers[0].tokenSecret=m,callers[0].domains={*},\
    callers[0].may={check},networkPolicy.enabled=true,networkPolicy.grpc[0].ipBlock.cidr=10.0.0.0/8,\
    networkPolicy.metrics[0].podSelector.matchLabels.app=prometheus,\
    extraEnv[0].name=PENSTOCK_LOG_LEVEL,extraEnv[0].value=warn";

/// Standard output, or everything printed if it fails.
fn attempt(command: &mut Command) -> Result<String, String> {
    let output = output_of(command.current_dir(project("")));
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    if output.status.success() { Ok(out) } else { Err(out + &err) }
}

#[track_caller]
fn succeed(command: &mut Command) -> String {
    attempt(command).unwrap_or_else(|text| panic!("{command:?}:\n{text}"))
}

fn read(path: &str) -> String {
    fs::read_to_string(project(path)).unwrap()
}

fn documents(yaml: &str) -> Vec<Json> {
    serde_yaml::Deserializer::from_str(yaml).map(|one| Json::deserialize(one).unwrap()).collect()
}

fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().unwrap().iter()
}

fn text(value: &Json) -> &str {
    value.as_str().unwrap()
}

/// The pattern's first group, wherever it matches.
fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

#[track_caller]
fn assert_serve_knows(settings: &str) {
    let pattern = r"(--[a-z-]+|PENSTOCK_[A-Z_]+)";
    let known = captures(pattern, &succeed(command().args(["serve", "--help"])));
    let used = captures(pattern, settings);
    assert!(!used.is_empty() && used.is_subset(&known), "{:?}", &used - &known);
}

fn helm(action: &str, values: &str) -> Command {
    let mut command = Command::new("helm");
    command.args([action, CHART, "--set", values]);
    command
}

fn render(values: &str) -> Vec<Json> {
    documents(&succeed(&mut helm("template", values)))
}

fn kind<'a>(objects: &'a [Json], kind: &str) -> &'a Json {
    objects.iter().find(|object| object["kind"] == kind).unwrap_or_else(|| panic!("no {kind}"))
}

fn pod(objects: &[Json]) -> &Json {
    &kind(objects, "Deployment")["spec"]["template"]["spec"]
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_chart_lints_and_mounts_every_file_that_its_flags_name() {
    for (values, files) in [("", 1), (EVERYTHING, 15)] {
        succeed(helm("lint", values).arg("--strict"));
        let objects = render(values);
        let (pod, container) = (pod(&objects), &pod(&objects)["containers"][0]);
        assert_eq!(pod["enableServiceLinks"], false);
        assert_serve_knows(&container.to_string());
        let paths = items(&container["args"]).filter_map(|flag| text(flag).split_once("=/"));
        let paths: Vec<_> = paths.map(|(_, path)| Path::new("/").join(path)).collect();
        assert_eq!(paths.len(), files);
        for path in paths {
            let holds = |mount: &&Json| {
                let mounted = Path::new(text(&mount["mountPath"]));
                path.starts_with(mounted) || (path.ends_with("teams") && mounted.starts_with(&path))
            };
            let mount = items(&container["volumeMounts"]).find(holds).unwrap();
            assert!(items(&pod["volumes"]).any(|volume| volume["name"] == mount["name"]));
        }
    }
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_chart_takes_a_stores_url_from_a_secret() {
    let objects = render("replicas=2,stores.default.urlSecret=db,stores.near.url=redis://near");
    let expected = serde_json::json!([
        { "name": "STORE_URL_0", "valueFrom": { "secretKeyRef": { "name": "db", "key": "url" } } },
        { "name": "PENSTOCK_STORE", "value": "default=$(STORE_URL_0) near=redis://near" },
    ]);
    assert_eq!(pod(&objects)["containers"][0]["env"], expected);
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_charts_optional_objects_point_at_its_pods() {
    let objects = render(EVERYTHING);
    let deployment = kind(&objects, "Deployment");
    assert_eq!(deployment["spec"]["replicas"], Json::Null);
    let scaled = &kind(&objects, "HorizontalPodAutoscaler")["spec"]["scaleTargetRef"];
    assert_eq!(scaled["name"], deployment["metadata"]["name"]);
    for name in ["PodDisruptionBudget", "ServiceMonitor"] {
        assert_eq!(kind(&objects, name)["spec"]["selector"], deployment["spec"]["selector"]);
    }
    let services = objects.iter().filter(|object| object["kind"] == "Service");
    let ports: Vec<_> = services.flat_map(|service| items(&service["spec"]["ports"])).collect();
    let open = &pod(&objects)["containers"][0]["ports"];
    assert!(ports.iter().all(|port| items(open).any(|own| own["name"] == port["targetPort"])));
    let scraped = &kind(&objects, "ServiceMonitor")["spec"]["endpoints"][0]["port"];
    assert_eq!(ports.iter().filter(|port| port["name"] == *scraped).count(), 1);
    let alerts = documents(&read("deploy/prometheus/alerts.yaml"));
    assert_eq!(kind(&objects, "PrometheusRule")["spec"], alerts[0]);
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_charts_container_serves_its_policy_and_passes_its_probes() {
    let (files, port) = (TempDir::new().unwrap(), free_port());
    let objects = render(&format!(
        "bindAddress=127.0.0.1,ports.metrics={port},ports.grpc=0,ports.http=0,ports.admin=0"
    ));
    let file = files.path().join("policy.yaml");
    fs::write(&file, text(&kind(&objects, "ConfigMap")["data"]["policy.yaml"])).unwrap();
    assert!(succeed(command().arg("validate").arg(&file)).contains("0 warnings"));

    let container = &pod(&objects)["containers"][0];
    let here = |flag| text(flag).replace("/etc/penstock/policy", files.path().to_str().unwrap());
    let mut serve = command();
    serve.args(items(&container["command"]).skip(1).chain(items(&container["args"])).map(here));
    let mut server = Process::spawn(&mut serve, &files.path().join("log"));
    let address = format!("127.0.0.1:{port}");
    server.wait_until(|_| TcpStream::connect(&address).ok());
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
        let path = text(&container[probe]["httpGet"]["path"]);
        assert_eq!(client::get(&address, path, &[]).status, 200, "{probe}");
    }
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_charts_container_serves_teams_to_its_callers_over_tls() {
    let (files, authority) = (TempDir::new().unwrap(), Authority::new());
    let objects = render(
        "teams.orders=orders-limits,tls.secret=tls,http.tls=true,admin.tls=true,metrics.tls=true,\
         callers[0].tokenSecret=shop,callers[0].domains={test},callers[0].may={check},logFormat=json,\
         bindAddress=127.0.0.1,ports.metrics=0,ports.grpc=0,ports.http=0,ports.admin=0",
    );
    let here = |text: &str| text.replace("/etc/penstock", files.path().to_str().unwrap());
    let own = authority.issue("127.0.0.1");
    let mut data = json!({
        "orders-limits": { "limits.yaml": policy(crate::outages::THREE) },
        "shop": { "token": "shop-token" },
        "tls": { "tls.crt": read(&own.cert), "tls.key": read(&own.key) },
    });
    for map in objects.iter().filter(|object| object["kind"] == "ConfigMap") {
        data[text(&map["metadata"]["name"])] = map["data"].clone();
    }
    let container = &pod(&objects)["containers"][0];
    for mount in items(&container["volumeMounts"]) {
        let volume =
            items(&pod(&objects)["volumes"]).find(|own| own["name"] == mount["name"]).unwrap();
        let source =
            volume["configMap"]["name"].as_str().or(volume["secret"]["secretName"].as_str());
        let folder = here(text(&mount["mountPath"]));
        fs::create_dir_all(&folder).unwrap();
        for (name, content) in data[source.unwrap()].as_object().unwrap() {
            fs::write(Path::new(&folder).join(name), here(text(content))).unwrap();
        }
    }
    let flags: Vec<_> = items(&container["args"]).map(|flag| here(text(flag))).collect();
    let server = Penstock::unconfigured(&flags.iter().map(String::as_str).collect::<Vec<_>>());

    let caller =
        Credentials { ca: Some(&authority.cert()), certificate: None, token: Some("shop-token") };
    let check = |domain| {
        let body = client::check_body(domain, "k=1").to_string();
        caller.send(server.address("http"), "POST /v1/check", &body).unwrap().0
    };
    assert_eq!(["test", "test", "test", "test", "api"].map(check), [200, 200, 200, 429, 403]);
    let (_, rules) = caller.send(server.address("admin"), "GET /v1/rules", "").unwrap();
    assert!(rules.contains("per-address"), "the chart's own policy is served too: {rules}");
    assert_eq!(container["readinessProbe"]["httpGet"]["scheme"], "HTTPS");
    assert_eq!(caller.send(server.address("metrics"), "GET /readyz", "").unwrap().0, 200);
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_network_policy_opens_only_the_ports_that_have_peers() {
    let objects = render(EVERYTHING);
    let policy = &kind(&objects, "NetworkPolicy")["spec"];
    assert_eq!(policy["podSelector"], kind(&objects, "Deployment")["spec"]["selector"]);
    let rule =
        |peer, port| json!({ "from": [peer], "ports": [{ "protocol": "TCP", "port": port }] });
    let expected = [
        rule(json!({ "ipBlock": { "cidr": "10.0.0.0/8" } }), 8081),
        rule(json!({ "podSelector": { "matchLabels": { "app": "prometheus" } } }), 9090),
    ];
    assert_eq!(policy["ingress"], json!(expected));
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn a_new_policy_changes_the_config_map_and_restarts_no_pod() {
    let mut with_file = helm("template", "");
    let changed = documents(&succeed(with_file.arg("--set-file=policy=config/plans.yaml")));
    assert_eq!(kind(&changed, "ConfigMap")["data"]["policy.yaml"], read("config/plans.yaml"));
    assert_eq!(kind(&changed, "Deployment"), kind(&render(""), "Deployment"));

    let own = render("policyConfigMap=mine");
    assert!(own.iter().all(|object| object["kind"] != "ConfigMap"));
    assert_eq!(pod(&own)["volumes"][0]["configMap"]["name"], "mine");
}

#[test]
#[ignore = "needs helm: .ci/run runs it"]
fn the_chart_refuses_values_that_would_mislead() {
    for (values, cause) in [
        ("replicas=2", "more than one replica needs redis.url"),
        ("autoscaling.enabled=true", "more than one replica needs redis.url"),
        ("redis.passwordSecret=a", "needs redis.url"),
        ("redis.url=redis://a,redis.tls.caSecret=b", "starts with rediss"),
        ("stores.ledger.caSecret=a", "needs one of url and urlSecret"),
        ("tls.clientCaSecret=a", "needs tls.secret"),
        ("tls.secret=a,tls.clientSans={b}", "needs tls.clientCaSecret"),
        ("admin.tls=true", "need tls.secret"),
        ("tls.secret=a,tls.clientCaSecret=b,metrics.tls=true", "probes show no certificate"),
        ("tls.secret=a,tls.clientCaSecret=b,http.expose=true", "needs http.tls or callers"),
        ("tls.secret=a,tls.clientCaSecret=b,http.expose=true,callers[0].san=c", "needs http.tls"),
        ("http.enabled=false,http.expose=true", "needs http.enabled"),
        ("callers[0].san=a", "needs tls.clientCaSecret"),
        ("teams.Orders=a", "small letters"),
        ("networkPolicy.enabled=true", "no caller could connect"),
        ("policy=", "set policy or policyConfigMap"),
    ] {
        let refusal = attempt(&mut helm("template", values)).unwrap_err();
        assert!(refusal.contains(cause), "{values}: {refusal}");
    }
}

#[test]
fn the_binary_its_metric_the_chart_and_the_docs_name_one_version() {
    let printed = succeed(command().arg("--version"));
    let version = printed.trim().trim_start_matches("penstock ");
    let server = Penstock::start(crate::outages::THREE, &[]);
    assert_eq!(server.metric(&format!(r#"penstock_build_info{{version="{version}"}}"#)), 1.0);
    let chart = &documents(&read(&format!("{CHART}/Chart.yaml")))[0];
    assert_eq!([&chart["version"], &chart["appVersion"]], [version; 2]);
    for file in [
        "deploy/Dockerfile",
        "deploy/ai-gateways/envoy-ai-gateway.yaml",
        "deploy/kubernetes/envoy-gateway-values.yaml",
        "docs/deploying.md",
    ] {
        assert_eq!(
            captures(r"penstock:(\d+\.[\d.]+)", &read(file)),
            [version.to_owned()].into(),
            "{file}"
        );
    }
    for (file, pattern) in [
        ("clients/go/README.md", r"penstock@v([\d.]+)"),
        ("clients/python/pyproject.toml", r#"(?m)^version = "(.*)""#),
        ("clients/rust/Cargo.toml", r#"(?m)^version = "(.*)""#),
        ("clients/typescript/package.json", r#""version": "(.*)""#),
    ] {
        assert_eq!(captures(pattern, &read(file)), [version.to_owned()].into(), "{file}");
    }
    assert!(read("CHANGELOG.md").contains(&format!("\n## {version}\n")));
}

#[test]
fn the_images_command_has_flags_that_serve_knows() {
    assert_serve_knows(read("deploy/Dockerfile").split_once("\nCMD ").unwrap().1);
}

#[test]
#[ignore = "needs docker-compose: .ci/run runs it"]
fn the_demo_is_valid_and_publishes_only_on_loopback() {
    let arguments = ["-f", "deploy/compose/compose.yaml", "config", "--format", "json"];
    let demo = succeed(Command::new("docker-compose").args(arguments));
    let demo: Json = serde_json::from_str(&demo).unwrap();
    let all = |key: &'static str| {
        let services = demo["services"].as_object().unwrap().values();
        services.filter_map(|service| service[key].as_array()).flatten().collect::<Vec<_>>()
    };
    assert_eq!(
        all("ports").iter().map(|port| &port["host_ip"]).collect::<Vec<_>>(),
        ["127.0.0.1"; 3]
    );
    for volume in all("volumes") {
        assert!(Path::new(text(&volume["source"])).exists(), "{volume}");
    }
    assert_serve_knows(&demo["services"]["penstock"]["environment"].to_string());
    succeed(envoy::command().args(["--mode", "validate", "-c", "deploy/compose/envoy.yaml"]));
    succeed(Command::new("promtool").args(["check", "config", "deploy/compose/prometheus.yaml"]));
}

#[test]
fn envoy_accepts_what_the_istio_filters_patch_in() {
    let filters = documents(&read("deploy/kubernetes/istio.yaml"));
    let patch = |index: usize| &filters[index]["spec"]["configPatches"][0]["patch"]["value"];
    let mut config = documents(&read("deploy/envoy.yaml")).remove(0);
    let resources = &mut config["static_resources"];
    let service = &patch(0)["typed_config"]["rate_limit_service"]["grpc_service"];
    resources["clusters"][0]["name"] = service["envoy_grpc"]["cluster_name"].clone();
    let manager = &mut resources["listeners"][0]["filter_chains"][0]["filters"][0]["typed_config"];
    manager["http_filters"][0] = patch(0).clone();
    manager["route_config"]["virtual_hosts"][0]["rate_limits"] = patch(1)["rate_limits"].clone();
    succeed(envoy::command().args(["--mode", "validate", "--config-yaml", &config.to_string()]));
}

#[test]
fn the_alerts_fire_when_they_should() {
    succeed(Command::new("promtool").args(["test", "rules", "deploy/prometheus/alerts-test.yaml"]));
}

#[test]
fn prometheus_finds_every_series_that_the_alerts_and_the_dashboard_select() {
    let redis = Redis::start();
    let rules = "- { key: a, rate_limit: { algorithm: concurrency, limit: 1, hold: 1h, adaptive: { latency: 1s } } }";
    let (files, address) = (TempDir::new().unwrap(), format!("127.0.0.1:{}", free_port()));
    let callers = files.path().join("callers.yaml");
    fs::write(&callers, "- { anyone: true, domains: [test], may: [check] }").unwrap();
    let callers = format!("--callers-file={}", callers.display());
    let postgres = Postgres::start();
    let ledger = format!("--store=ledger={}", postgres.url());
    let server = Penstock::start(
        rules,
        &["--redis", &redis.url(), &ledger, "--metrics-addr=127.0.0.1:0", &callers],
    );
    assert_eq!(server.post("/v1/check", client::check_body("test", "a=1")).status, 200);
    server.rewrite("- broken");

    let targets = json!([{ "targets": [server.address("metrics")] }]);
    let job = json!({ "job_name": "penstock", "scrape_interval": "1s", "static_configs": targets });
    let config = json!({ "scrape_configs": [job] });
    fs::write(files.path().join("prometheus.yaml"), config.to_string()).unwrap();
    let mut command = Command::new("prometheus");
    command.current_dir(files.path()).args(["--web.listen-address", &address]);
    command.args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data"]);
    let mut prometheus = Process::spawn(&mut command, &files.path().join("log"));
    prometheus.wait_until(|_| TcpStream::connect(&address).ok());
    prometheus.wait_until(|_| (client::get(&address, "/-/ready", &[]).status == 200).then_some(()));
    let has_result = |query: &str| {
        let path = format!("/api/v1/query?query={}", utf8_percent_encode(query, NON_ALPHANUMERIC));
        let reply = client::get(&address, &path, &[]);
        assert_eq!(reply.status, 200, "{query}: {}", reply.body);
        items(&reply.json()["data"]["result"]).count() > 0
    };
    prometheus.wait_until(|_| has_result("rate(penstock_decisions_total[1m])").then_some(()));

    let dashboard = read("deploy/grafana/dashboard.json").replace("$__rate_interval", "1m");
    let dashboard = dashboard.replace("$job", "penstock").replace("$domain", ".*");
    let dashboard: Json = serde_json::from_str(&dashboard).unwrap();
    let targets = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let queries: Vec<_> = targets.map(|target| text(&target["expr"])).collect();
    assert!(queries.len() > 20);
    for query in queries {
        eventually(query, || has_result(query).then_some(()));
    }

    let others = read("deploy/prometheus/alerts.yaml")
        + &items(&dashboard["templating"]["list"])
            .map(|one| text(&one["query"]))
            .collect::<String>();
    let selectors = captures(r"((?:penstock|process)_\w+(?:\{[^}]*\})?)", &others);
    assert!(selectors.len() > 10);
    for selector in selectors {
        eventually(&selector, || has_result(&selector).then_some(()));
    }
}

#[test]
fn the_schema_describes_every_key_of_the_format() {
    let schema: Json = serde_json::from_str(&read("deploy/policy.schema.json")).unwrap();
    let source = read("src/policy/yaml/schema.rs");
    let features = fs::read_dir(project("src/features")).unwrap();
    let features =
        features.filter_map(|entry| fs::read_to_string(entry.ok()?.path().join("policy.rs")).ok());
    let nested = Regex::new(r"fields: &\[.*\]").unwrap();
    let feature_keys: Vec<_> = features
        .flat_map(|source| captures(r#"\(\s*"(\w+)",\s+Shape"#, &nested.replace_all(&source, "")))
        .collect();
    assert!(feature_keys.iter().any(|key| key == "adaptive"), "{feature_keys:?}");
    for (name, pointer) in [
        ("DOCUMENT", "/properties"),
        ("DENIAL", "/$defs/template/properties"),
        ("KEY", "/$defs/key/properties"),
        ("RULE", "/$defs/rule/properties"),
        ("LIMIT", "/$defs/limit/properties"),
        ("REPLACED", "/$defs/replaced/properties"),
    ] {
        let (_, rest) = source.split_once(&format!("static {name}:")).unwrap();
        let mut keys = captures(r#"\("(\w+)", Shape"#, rest.split_once("};").unwrap().0);
        keys.extend(feature_keys.iter().filter(|_| name == "LIMIT").cloned());
        assert!(!keys.is_empty());
        for key in keys {
            assert!(schema.pointer(pointer).unwrap()[&key]["description"].is_string(), "{key}");
        }
    }
}

#[test]
fn the_schema_accepts_the_shipped_policies_and_refuses_a_misspelt_key() {
    let checker = || {
        let mut command = Command::new("python3");
        command.envs(env::var_os("CHECK_JSONSCHEMA_DIR").map(|path| ("PYTHONPATH", path)));
        command.args(["-m", "check_jsonschema", "--schemafile", "deploy/policy.schema.json"]);
        command
    };
    let shipped =
        ["config", "config/billing", "config/llm"].map(|path| fs::read_dir(project(path)).unwrap());
    let shipped = shipped.into_iter().flatten().map(|entry| entry.unwrap().path());
    succeed(checker().args(shipped.filter(|path| path.is_file())));

    let files = TempDir::new().unwrap();
    let file = files.path().join("policy.yaml");
    fs::write(
        &file,
        policy("- { key: a, rate_limit: { algorithm: gcra, limit: 1, per: 1s, brust: 2 } }"),
    )
    .unwrap();
    let refusal = attempt(checker().arg(file)).unwrap_err();
    assert!(refusal.contains("'brust' was unexpected"), "{refusal}");
}
