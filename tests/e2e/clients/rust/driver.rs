//! Takes a scenario's steps with the Rust client.

use std::{convert::Infallible, fs, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderMap, Request, Response, StatusCode, header::RETRY_AFTER, request::Parts};
use http_body_util::{BodyExt, Empty, StreamBody, combinators::BoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
};
use hyper_util::rt::TokioIo;
use penstock_client::{
    Call, Certificate, Client, ClientTlsConfig, Decision, Error, Identity, LimitLayer, RetryBudget,
    SettleState, Usage, WhenAway,
};
use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;
use tokio::{net::TcpListener, runtime::Runtime, task::JoinHandle};
use tower::{Layer, ServiceExt, service_fn};
use tracing::{Dispatch, dispatcher};

use crate::{clients::driver::Driver, support::process::in_time};

pub struct InProcess {
    state: State,
    runtime: Runtime,
    logging: Dispatch,
    log: NamedTempFile,
}

#[derive(Default)]
struct State {
    client: Option<Client>,
    held: Vec<Decision>,
    started: Option<JoinHandle<Result<Decision, Error>>>,
}

impl InProcess {
    pub fn start() -> Self {
        let log = NamedTempFile::new().unwrap();
        let logging = Dispatch::new(
            tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap())).finish(),
        );
        let (mut builder, for_workers) =
            (tokio::runtime::Builder::new_multi_thread(), logging.clone());
        builder.on_thread_start(move || std::mem::forget(dispatcher::set_default(&for_workers)));
        Self {
            state: State::default(),
            runtime: builder.worker_threads(1).enable_all().build().unwrap(),
            logging,
            log,
        }
    }
}

impl Driver for InProcess {
    fn ask(&mut self, step: &str, arguments: Json) -> Json {
        let _logging = dispatcher::set_default(&self.logging);
        self.runtime.block_on(in_time(step, self.state.take(step, &arguments))).unwrap_or_else(
            |error| match error {
                Error::Refused(_) => json!({ "error": "refused" }),
                Error::Unsettled(_) => json!({ "error": "unsettled" }),
                _ => json!({ "error": "settings" }),
            },
        )
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl State {
    async fn take(&mut self, step: &str, given: &Json) -> Result<Json, Error> {
        if step == "connect" {
            self.client = Some(connect(given)?);
            return Ok(json!({}));
        }
        let (client, call, patience) =
            (self.client.clone().unwrap(), call_of(given), seconds(&given["patience"]));
        match step {
            "check" => return Ok(shown(&client.check(&call).await?)),
            "acquire" => return Ok(shown(&client.acquire(&call, patience).await?)),
            "reserve" => {
                let decision = client.reserve(&call, patience).await?;
                let answer = shown(&decision);
                self.held.extend(decision.allowed.then_some(decision));
                return Ok(answer);
            }
            "crowd" => {
                let callers = (0..given["callers"].as_u64().unwrap())
                    .map(|_| client.acquire(&call, patience));
                let all = join_all(callers).await.into_iter().collect::<Result<Vec<_>, _>>()?;
                let (allowed, attempts) =
                    (all.iter().filter(|one| one.allowed), all.iter().map(|one| one.attempts));
                return Ok(
                    json!({ "allowed": allowed.count(), "attempts": attempts.sum::<u32>() }),
                );
            }
            "use" => self.held.iter_mut().for_each(|held| held.reservation.usage = usage_of(given)),
            "settle" => {
                let state = match self.held.last_mut().unwrap().reservation.try_settle().await? {
                    SettleState::Settled => "settled",
                    SettleState::AlreadySettled => "already_settled",
                    _ => "unknown",
                };
                return Ok(json!({ "state": state }));
            }
            "end" => self.held.clear(),
            "flush" => client.flush().await,
            "start" => {
                self.started =
                    Some(tokio::spawn(async move { client.reserve(&call, patience).await }))
            }
            "cancel" => {
                self.started.as_ref().unwrap().abort();
                assert!(self.started.take().unwrap().await.unwrap_err().is_cancelled());
            }
            "serve" => return Ok(json!({ "address": serve(client, given).await })),
            _ => panic!("there is no step {step}"),
        }
        Ok(json!({}))
    }
}

fn seconds(given: &Json) -> Duration {
    Duration::from_secs_f64(given.as_f64().unwrap())
}

fn connect(given: &Json) -> Result<Client, Error> {
    let addresses = given["to"].as_array().unwrap().iter().filter_map(Json::as_str);
    let when_away = if given["when_away"] == "open" { WhenAway::Open } else { WhenAway::Closed };
    let mut builder = Client::builder(addresses, when_away)
        .timeout(seconds(&given["timeout"]))
        .settle_timeout(seconds(&given["settle_timeout"]));
    if let Some(burst) = given["retries"].as_f64() {
        builder = builder.retry_budget(RetryBudget { burst, per_second: 0.0, per_call: 0.0 });
    }
    if let Some(token) = given["token"].as_str() {
        builder = builder.token(token);
    }
    if given["tls"].is_object() {
        let [ca, cert, key] = ["ca", "cert", "key"]
            .map(|name| fs::read(given["tls"][name].as_str().unwrap()).unwrap());
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(ca));
        builder = builder.tls(tls.identity(Identity::from_pem(cert, key)));
    }
    builder.build()
}

fn amounts_of(given: &Json) -> impl Iterator<Item = (String, u64)> {
    given["amounts"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, amount)| (name.clone(), amount.as_u64().unwrap()))
}

fn call_of(given: &Json) -> Call {
    let mut call = Call::new(given["domain"].as_str().unwrap());
    for descriptor in given["call"].as_array().into_iter().flatten() {
        let entry = (descriptor["key"].as_str().unwrap(), given["value"].as_str().unwrap());
        call = call.descriptor_costing([entry], descriptor["cost"].as_u64().unwrap());
    }
    let call = amounts_of(given).fold(call, |call, (name, amount)| call.amount(name, amount));
    given["request_id"].as_str().into_iter().fold(call, Call::request_id)
}

fn usage_of(given: &Json) -> Usage {
    let mut usage = Usage::default();
    (usage.cost, usage.amounts) = (given["cost"].as_u64(), amounts_of(given).collect());
    usage.overloaded = given["overloaded"] == true;
    if let Some(status) = given["status"].as_u64() {
        let headers = HeaderMap::from_iter(
            given["retry_after"].as_str().map(|text| (RETRY_AFTER, text.parse().unwrap())),
        );
        usage.record_response(StatusCode::from_u16(status as u16).unwrap(), &headers);
    }
    usage
}

fn shown(decision: &Decision) -> Json {
    json!({
        "allowed": decision.allowed,
        "away": decision.away,
        "attempts": decision.attempts,
        "retry_after": decision.retry_after.map(|span| span.as_secs_f64()),
        "used": decision.limits.iter().map(|limit| limit.used).collect::<Vec<_>>(),
        "id": decision.reservation.id(),
    })
}

async fn serve(client: Client, given: &Json) -> String {
    let value = given["value"].as_str().unwrap().to_owned();
    let inner = |position: usize| {
        let call = given["inner"][position]
            .as_str()
            .map(|key| Call::new("test").descriptor([(key, &*value)]));
        LimitLayer::new(client.clone(), move |_: &Parts| call.clone())
    };
    let inner = inner(0).layer(inner(1).layer(service_fn(answer)));
    let request_id = given["request_id"].as_str().map(String::from);
    let layer = LimitLayer::new(client, move |request: &Parts| {
        let key = request.uri.path().split('/').nth(1).filter(|key| *key != "free")?;
        let call = Call::new("test").descriptor([(key, &*value)]).amount("output", 100);
        Some(request_id.iter().fold(call, Call::request_id))
    });
    let layer = if given["reserve"] == true { layer.reserving() } else { layer };
    let (service, listener) = (layer.layer(inner), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = service.clone();
            let service =
                hyper::service::service_fn(move |request| service.clone().oneshot(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    address
}

async fn answer(
    request: Request<Incoming>,
) -> Result<Response<BoxBody<Bytes, Infallible>>, Infallible> {
    let (response, nothing) = (Response::builder(), Empty::new().boxed());
    let response = match request.uri().path().rsplit('/').next().unwrap() {
        "ok" => response.body(nothing),
        "usage" => {
            response.extension(usage_of(&json!({ "amounts": { "output": 7 } }))).body(nothing)
        }
        "stream" => {
            let frames = stream::iter([Ok(Frame::data("more".into()))]).chain(stream::pending());
            response.body(BodyExt::boxed(StreamBody::new(frames)))
        }
        status => response.status(status).header(RETRY_AFTER, "500").body(nothing),
    };
    Ok(response.unwrap())
}
