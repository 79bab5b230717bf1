//! Callers, over gRPC and HTTP.

use std::time::Duration;

use futures_util::future::join_all;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value as Json, json};
use tonic::{Status, transport::Channel};

use self::wire::envoy::service::ratelimit::v3::{
    rate_limit_response::Code, rate_limit_service_client::RateLimitServiceClient,
};
pub use self::wire::envoy::{
    extensions::common::ratelimit::v3::{RateLimitDescriptor, rate_limit_descriptor::Entry},
    service::ratelimit::v3::{RateLimitRequest, RateLimitResponse},
};
use super::process::{PATIENCE, in_time};

#[allow(clippy::all, dead_code)]
pub mod wire {
    include!(concat!(env!("OUT_DIR"), "/client/client.rs"));
}

/// For the domain `test`. Descriptors are separated by spaces: `k=v,k=v`, then perhaps `*COST`.
pub fn request(text: &str) -> RateLimitRequest {
    let entry = |text: &str| {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        Entry { key: key.into(), value: value.into() }
    };
    let descriptor = |text: &str| {
        let (entries, cost) = text.split_once('*').unwrap_or((text, ""));
        RateLimitDescriptor {
            entries: entries.split(',').map(entry).collect(),
            hits_addend: cost.trim_start_matches('-').parse().ok(),
            is_negative_hits: cost.starts_with('-'),
            limit: None,
        }
    };
    let descriptors = text.split(' ').map(descriptor).collect();
    RateLimitRequest { domain: "test".into(), descriptors, hits_addend: 0 }
}

/// The same descriptors, as the body of `/v1/check`.
pub fn check_body(domain: &str, text: &str) -> Json {
    let text_of = |bytes| String::from_utf8(bytes).unwrap();
    let entry = |entry: Entry| json!({ "key": text_of(entry.key), "value": text_of(entry.value) });
    let descriptor = |one: RateLimitDescriptor| json!({ "entries": one.entries.into_iter().map(entry).collect::<Json>(), "cost": one.hits_addend });
    json!({ "domain": domain, "descriptors": request(text).descriptors.into_iter().map(descriptor).collect::<Json>() })
}

impl RateLimitResponse {
    pub fn is_allowed(&self) -> bool {
        self.overall_code() == Code::Ok
    }

    pub fn is_degraded(&self) -> bool {
        self.dynamic_metadata.as_ref().is_some_and(|own| own.fields.contains_key("degraded"))
    }
}

#[derive(Clone)]
pub struct Grpc {
    pub channel: Channel,
    /// The deadline that each call tells the server of, and at which it gives up.
    pub timeout: Option<Duration>,
}

impl Grpc {
    pub async fn connect(address: &str) -> Self {
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
        // For other services' clients on this channel. The server is not told of it.
        let endpoint = endpoint.timeout(2 * PATIENCE);
        Self { channel: in_time("it connects", endpoint.connect()).await.unwrap(), timeout: None }
    }

    pub async fn send(&self, message: RateLimitRequest) -> Result<RateLimitResponse, Status> {
        let mut call = tonic::Request::new(message);
        self.timeout.inspect(|&timeout| call.set_timeout(timeout));
        let mut client = RateLimitServiceClient::new(self.channel.clone());
        Ok(in_time("a call is answered", client.should_rate_limit(call)).await?.into_inner())
    }

    pub async fn send_gzipped(
        &self,
        message: RateLimitRequest,
    ) -> Result<RateLimitResponse, Status> {
        let client = RateLimitServiceClient::new(self.channel.clone());
        let mut client = client.send_compressed(tonic::codec::CompressionEncoding::Gzip);
        Ok(in_time("a call is answered", client.should_rate_limit(message)).await?.into_inner())
    }

    pub async fn ask(&self, descriptors: &str) -> RateLimitResponse {
        self.send(request(descriptors)).await.unwrap()
    }

    /// Waits until Redis decides this call, and gives its answer.
    pub async fn enforcing(&self, descriptors: &str) -> RateLimitResponse {
        let asking = async {
            loop {
                match self.send(request(descriptors)).await {
                    Ok(answer) if !answer.is_degraded() => return answer,
                    _ => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        };
        in_time("Redis decides again", asking).await
    }

    pub async fn admitted(&self, descriptors: &str, times: usize) -> usize {
        admitted_across(std::slice::from_ref(self), descriptors, times).await
    }
}

/// Tells the server of a deadline, but waits on past it. A [`Channel`] would give up, and the test
/// would then turn on the few milliseconds that the server leaves for the way back.
#[derive(Clone)]
pub struct PatientGrpc {
    sender: SendRequest<tonic::body::Body>,
    origin: http::Uri,
}

impl PatientGrpc {
    pub async fn connect(address: &str) -> Self {
        let stream = tokio::net::TcpStream::connect(address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
        let (sender, connection) = in_time("it connects", handshake).await.unwrap();
        tokio::spawn(connection);
        Self { sender, origin: format!("http://{address}").parse().unwrap() }
    }

    pub async fn ask(&self, descriptors: &str, deadline: Duration) -> RateLimitResponse {
        let Self { mut sender, origin } = self.clone();
        let service = tower::service_fn(move |call| sender.send_request(call));
        let mut call = tonic::Request::new(request(descriptors));
        call.set_timeout(deadline);
        let mut client = RateLimitServiceClient::with_origin(service, origin);
        in_time("a call is answered", client.should_rate_limit(call)).await.unwrap().into_inner()
    }
}

/// One call of a [`PatientGrpc`].
pub async fn ask_with_deadline(
    address: &str,
    descriptors: &str,
    deadline: Duration,
) -> RateLimitResponse {
    PatientGrpc::connect(address).await.ask(descriptors, deadline).await
}

/// Makes all the calls at once, dealt out among the replicas. None may be degraded.
pub async fn admitted_across(replicas: &[Grpc], descriptors: &str, times: usize) -> usize {
    let calls = replicas.iter().cycle().take(times).map(|replica| replica.ask(descriptors));
    let answers = join_all(calls).await;
    assert!(!answers.iter().any(RateLimitResponse::is_degraded), "an answer was degraded");
    answers.iter().filter(|answer| answer.is_allowed()).count()
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: String,
}

impl Reply {
    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Json {
        serde_json::from_str(&self.body).unwrap()
    }
}

pub fn get(address: &str, path: &str, headers: &[(&str, &[u8])]) -> Reply {
    send("GET", address, path, headers, "")
}

pub fn send(
    method: &str,
    address: &str,
    path: &str,
    headers: &[(&str, &[u8])],
    body: &str,
) -> Reply {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let config = config.timeout_global(Some(PATIENCE));
    let agent = config.allow_non_standard_methods(true).build().new_agent();
    let request = http::Request::builder().method(method).uri(format!("http://{address}{path}"));
    let request =
        headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (head, mut body) = agent.run(request.body(body).unwrap()).unwrap().into_parts();
    let body = body.with_config().limit(u64::MAX).read_to_string().unwrap();
    Reply { status: head.status.as_u16(), headers: head.headers, body }
}
