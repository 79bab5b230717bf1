//! How a caller of the billing run sends one message, and hangs up.

use std::time::Duration;

use serde_json::Value as Json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};
use tonic::{Status, transport::Channel};

use super::plan::Plan;
use crate::support::client::{
    self, check_body,
    wire::penstock::v1::{CheckRequest, Descriptor, Entry, limiter_client::LimiterClient},
};

/// They stay the same when a replica is started again.
#[derive(Clone)]
pub struct Addresses {
    pub grpc: String,
    pub http: String,
}

#[derive(Debug)]
pub struct Answer {
    pub allowed: bool,
    pub degraded: bool,
    pub reservation: String,
}

/// It connects when it is first used, and again after a failure.
pub fn grpc_client(addresses: &Addresses) -> LimiterClient<Channel> {
    let endpoint = Channel::from_shared(format!("http://{}", addresses.grpc)).unwrap();
    LimiterClient::new(endpoint.connect_lazy())
}

pub async fn check_over_grpc(
    mut client: LimiterClient<Channel>,
    plan: &Plan,
    deadline: Option<Duration>,
) -> Result<Answer, Status> {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let entry =
        |own: client::Entry| Entry { key: text(own.key).into(), value: text(own.value).into() };
    let descriptors = client::request(&plan.descriptors()).descriptors.into_iter().map(|own| {
        let entries = own.entries.into_iter().map(entry).collect();
        Descriptor { entries, cost: own.hits_addend, refund: false }
    });
    let mut request = tonic::Request::new(CheckRequest {
        domain: "test".into(),
        descriptors: descriptors.collect(),
        request_id: plan.name.clone().into(),
        ..CheckRequest::default()
    });
    deadline.inspect(|&deadline| request.set_timeout(deadline));
    let answer = client.check(request).await?.into_inner();
    let reservation = text(answer.reservation.into());
    Ok(Answer { allowed: answer.allowed, degraded: answer.degraded, reservation })
}

/// Hangs up after `patience`, but only the sending half of its connection. So it still learns whether
/// the replica had answered by the time that it noticed. None if it had not.
pub async fn check_over_http(
    addresses: &Addresses,
    plan: &Plan,
    patience: Duration,
) -> Option<Answer> {
    let (host, body) = (&addresses.http, check_body("test", &plan.descriptors()).to_string());
    let mut head = format!("POST /v1/check HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n");
    if plan.has_request_id {
        head += &format!("Idempotency-Key: {}\r\n", plan.name);
    }
    let request = format!("{head}Content-Length: {}\r\n\r\n{body}", body.len());
    let mut stream = TcpStream::connect(host).await.unwrap();
    stream.write_all(request.as_bytes()).await.unwrap();
    if timeout(patience, stream.peek(&mut [0])).await.is_err() {
        // It fails if the replica has answered and closed just now.
        stream.shutdown().await.ok();
    }
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    let (head, body) = reply.split_once("\r\n\r\n")?;
    assert!(matches!(&head[9..12], "200" | "429"), "{plan:?}: {reply}");
    let answer: Json = serde_json::from_str(body).unwrap();
    Some(Answer {
        allowed: answer["allowed"] == true,
        degraded: answer["degraded"] == true,
        reservation: answer["reservation"].as_str().unwrap().to_owned(),
    })
}
