//! Meters one LLM call over gRPC: `cargo run --example meter -- 127.0.0.1:8081 SESSION`

use std::error::Error;

use tonic::transport::Channel;

use self::wire::penstock::v1::{
    CheckRequest, Descriptor, Entry, SettleRequest, limiter_client::LimiterClient,
};

/// In your own project, compile proto/penstock/v1/limiter.proto with tonic-prost-build.
#[allow(clippy::all, dead_code)]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/client/client.rs"));
}

/// Stands in for your model. Gives the tokens used.
async fn call_model() -> Result<u64, Box<dyn Error>> {
    Ok(42)
}

pub async fn metered_call(address: &str, session: &str) -> Result<(), Box<dyn Error>> {
    let channel = Channel::from_shared(format!("http://{address}"))?.connect().await?;
    let mut limiter = LimiterClient::new(channel);
    let entries = vec![Entry { key: "agent_session".into(), value: session.into() }];
    let descriptors = vec![Descriptor { entries, cost: Some(500), refund: false }];
    let check = CheckRequest { domain: "agents".into(), descriptors, ..Default::default() };
    let answer = limiter.check(check).await?.into_inner();
    if !answer.allowed {
        return Err(format!("denied: retry in {:?}", answer.retry_after).into());
    }
    // With no cost, as when the model fails, settling frees the stream and keeps the estimate.
    let used = call_model().await;
    let cost = used.as_ref().ok().copied();
    limiter
        .settle(SettleRequest { reservation: answer.reservation, cost, ..Default::default() })
        .await?;
    used.map(drop)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, session] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give an address and a session".into());
    };
    metered_call(address, session).await
}
