//! The examples of deploy/ai-gateways, under the calls that those gateways' sources make.

use std::fs;

use serde::Deserialize;
use serde_json::Value as Json;

use crate::support::{
    client::{
        Entry, Grpc, RateLimitDescriptor, RateLimitRequest, request,
        wire::ratelimit::config::ratelimit::v3::{
            RateLimitConfig,
            rate_limit_config::{Limit, Rule},
        },
    },
    drop_in::Launch,
    peers::ControlPlane,
    penstock::Penstock,
    process::free_port,
    project,
    redis::Redis,
};

fn documents(name: &str) -> Vec<Json> {
    let text = fs::read_to_string(project("deploy/ai-gateways").join(name)).unwrap();
    serde_yaml::Deserializer::from_str(&text).map(|one| Json::deserialize(one).unwrap()).collect()
}

fn text(value: &Json) -> String {
    value.as_str().unwrap().to_owned()
}

/// Makes agentgateway's calls for one request, from its `remoteRateLimit` policy. Returns whether it is served.
async fn through_agentgateway(client: &Grpc, team: &str, input: u64, output: u64) -> bool {
    let config = documents("agentgateway.yaml").remove(0);
    let policy = &config["binds"][0]["listeners"][0]["routes"][0]["policies"]["remoteRateLimit"];
    let evaluate = |expression: &Json| match &*text(expression) {
        "apiKey.team" => team.to_owned(),
        "llm.inputTokens" => input.to_string(),
        "llm.outputTokens" => output.to_string(),
        "llm.totalTokens" => (input + output).to_string(),
        literal => literal.trim_matches('"').to_owned(),
    };
    let call = async |kind: &str, cost: &dyn Fn(&Json) -> Option<u64>| {
        let entry = |entry: &Json| Entry {
            key: text(&entry["key"]).into(),
            value: evaluate(&entry["value"]).into(),
        };
        let descriptor = |given: &Json| RateLimitDescriptor {
            entries: given["entries"].as_array().unwrap().iter().map(entry).collect(),
            hits_addend: cost(given),
            ..RateLimitDescriptor::default()
        };
        let all = policy["descriptors"].as_array().unwrap().iter();
        let descriptors = all.filter(|given| given["type"] == kind).map(descriptor).collect();
        let message = RateLimitRequest {
            domain: text(&policy["domain"]).into(),
            descriptors,
            hits_addend: 0,
        };
        client.send(message).await.unwrap().is_allowed()
    };
    let is_served = call("requests", &|_| None).await && call("tokens", &|_| Some(0)).await;
    if is_served {
        call("tokens", &|given| Some(evaluate(&given["cost"]).parse().unwrap())).await;
    }
    is_served
}

#[tokio::test]
async fn agentgateway_is_denied_once_its_reports_have_spent_a_budget() {
    let (redis, policy) = (Redis::start(), project("deploy/ai-gateways/agentgateway-policy.yaml"));
    let server = Penstock::serve(&policy, &["--redis", &redis.url()]);
    let client = server.grpc().await;
    for (team, input, output, expected) in [
        ("over", 400, 200, [true, true, false, false, false]),
        ("exactly", 400, 100, [true, true, false, false, false]),
        ("under", 100, 50, [true; 5]),
    ] {
        let mut served = Vec::new();
        for _ in expected {
            served.push(through_agentgateway(&client, team, input, output).await);
        }
        assert_eq!(served, expected, "{team}");
        let read = crate::support::client::check_body("agentgateway", &format!("spend={team}*0"));
        let count = served.iter().filter(|served| **served).count() as u64;
        let used = &server.post("/v1/check", read).json()["limits"][0]["used"];
        assert_eq!(text(used), (count * (3 * input + 15 * output)).to_string(), "{team}");
    }
    assert_eq!(server.metric("penstock_unpriced_amounts_total"), 0.0);

    // The price list denies by itself, too.
    server.manage("override set agentgateway spend=poor --limit 900").unwrap();
    for expected in [true, true, false] {
        assert_eq!(through_agentgateway(&client, "poor", 100, 10).await, expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn envoy_ai_gateway_is_denied_once_every_backend_of_a_route_is_spent() {
    const DAY: i32 = 4;
    let [_, deployment, quota] = &documents("envoy-ai-gateway.yaml")[..] else {
        panic!("not three")
    };
    let (redis, xds_port) = (Redis::start(), free_port());
    let mut launch = Launch::new(&redis, "");
    for variable in
        deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap()
    {
        launch.set(&format!("{}={}", text(&variable["name"]), text(&variable["value"])));
    }
    launch.set(&format!(
        "REDIS_URL={} CONFIG_GRPC_XDS_SERVER_URL=127.0.0.1:{xds_port}",
        redis.address()
    ));
    let server = launch.start();
    assert_eq!(server.get("PORT", "/healthcheck").status, 200);

    // What the controller makes of the QuotaPolicy, for its backend and for a second one.
    let per_model = &quota["spec"]["perModelQuotas"][0];
    let (model, bucket) = (text(&per_model["modelName"]), &per_model["quota"]["defaultBucket"]);
    assert_eq!(bucket["duration"], "1d");
    let requests_per_unit = bucket["limit"].as_u64().unwrap() as u32;
    let of_backend = |name: &str| Rule {
        key: "backend_name".into(),
        value: format!("default/{name}"),
        descriptors: vec![Rule {
            key: "model_name_override".into(),
            value: model.clone(),
            rate_limit: Some(Limit { unit: DAY, requests_per_unit, ..Limit::default() }),
            quota_mode: true,
            ..Rule::default()
        }],
        ..Rule::default()
    };
    let domain = "ai-gateway-quota";
    let descriptors = ["openai", "spare"].map(of_backend).into();
    let (plane, _serving) = ControlPlane::start(xds_port, None);
    assert_eq!(plane.answer_to("").node.unwrap().id, "envoy-ai-gateway-ratelimit");
    let config = RateLimitConfig { name: domain.into(), domain: domain.into(), descriptors };
    assert_eq!(plane.push("1", &config).error_detail, None);

    let client = server.grpc().await;
    let call = async |backends: &[&str], cost: &str| {
        let descriptor =
            |name| format!("backend_name=default/{name},model_name_override={model}{cost}");
        let descriptors = backends.iter().map(descriptor).collect::<Vec<_>>().join(" ");
        client
            .send(RateLimitRequest { domain: domain.into(), ..request(&descriptors) })
            .await
            .unwrap()
    };
    // The check names every backend of the route, and no cost. The report names the one that was used.
    for expected in [true, true, false, false, false] {
        assert_eq!(call(&["openai"], "").await.is_allowed(), expected);
        if expected {
            call(&["openai"], "*600").await;
        }
    }
    assert!(!call(&["openai"], "*0").await.is_allowed());
    let either = call(&["openai", "spare"], "").await;
    assert_eq!((either.is_allowed(), either.statuses[1].limit_remaining), (true, 999));
    call(&["spare"], "*999").await;
    assert!(!call(&["openai", "spare"], "").await.is_allowed());
}
