//! Takes the policy from a control plane: ADS, state of the world.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use http::HeaderMap;
use prost::{Message, Name};
use prost_types::{Any, Struct};
use tokio::{sync::mpsc, task::spawn_blocking, time::sleep};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, metadata::MetadataMap};

use super::{Compile, reload::apply_policy};
use crate::{
    api::json,
    limiter::Shared,
    net,
    policy::{MAX_FILE_BYTES, PolicySet, Source},
    proto::{
        self, RateLimitConfig,
        discovery::{
            DiscoveryRequest,
            aggregated_discovery_service_client::AggregatedDiscoveryServiceClient,
            discovery_request::{Node, Status},
        },
    },
    tls::ClientTls,
};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct XdsSettings {
    pub address: String,
    pub node_id: String,
    pub node_metadata: Vec<(String, String)>,
    pub headers: HeaderMap,
    pub tls: Option<ClientTls>,
}

impl XdsSettings {
    /// Follows the control plane, reconnecting with backoff. The last good policy stays in force meanwhile.
    pub(super) async fn follow(self, compile: Compile, shared: Arc<Shared>) {
        let mut backoff = FIRST_BACKOFF;
        loop {
            let Err(error) = self.subscribe(compile, &shared, || backoff = FIRST_BACKOFF).await;
            tracing::warn!(
                xds = self.address,
                error = format!("{error:#}"),
                "the control plane is unavailable"
            );
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            backoff = MAX_BACKOFF.min(2 * backoff);
        }
    }

    async fn subscribe(
        &self,
        compile: Compile,
        shared: &Arc<Shared>,
        mut on_response: impl FnMut(),
    ) -> Result<std::convert::Infallible> {
        let fields =
            self.node_metadata.iter().map(|(key, value)| (key.clone(), value.as_str().into()));
        // Send no version, even on a reconnect. A restarted control plane numbers its versions afresh, so it
        // could mistake an old version for its current one and send nothing.
        let mut request = DiscoveryRequest {
            node: Some(Node {
                id: self.node_id.clone(),
                metadata: Some(Struct { fields: fields.collect() }),
            }),
            type_url: format!("type.googleapis.com/{}", RateLimitConfig::full_name()),
            ..DiscoveryRequest::default()
        };
        let (requests, sent) = mpsc::channel(1);
        requests.send(request.clone()).await?;
        let mut call = tonic::Request::new(ReceiverStream::new(sent));
        *call.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
        let channel = net::grpc_channel(&self.address, self.tls.clone()).await?;
        let mut client = AggregatedDiscoveryServiceClient::new(channel)
            .max_decoding_message_size(MAX_FILE_BYTES as usize);
        let mut responses = client.stream_aggregated_resources(call).await?.into_inner();
        let mut refused_version = None;
        while let Some(response) = responses.message().await? {
            on_response();
            // Some control planes answer a refusal by resending it at once, so pause to avoid a busy loop.
            if refused_version.as_ref() == Some(&response.version_info) {
                sleep(Duration::from_secs(1)).await;
            }
            let policy = spawn_blocking(move || translate(&response.resources, compile)).await?;
            let refusal = apply_policy(shared, policy).await;
            match refusal {
                None => {
                    request.version_info = response.version_info;
                    refused_version = None;
                }
                Some(_) => refused_version = Some(response.version_info),
            }
            request.error_detail =
                refusal.map(|message| Status { code: Code::InvalidArgument.into(), message });
            request.response_nonce = response.nonce;
            requests.send(request.clone()).await?;
        }
        bail!("it ended the stream")
    }
}

/// Compiles resources by converting them to JSON, which is valid YAML, so they are checked just as files are.
fn translate(resources: &[Any], compile: Compile) -> Result<PolicySet> {
    let config_type = proto::descriptor::<RateLimitConfig>()?;
    let count = |resource: &Any| proto::count_fields(&resource.value, &config_type);
    ensure!(
        resources.iter().map(count).sum::<usize>() <= Source::MAX_ITEMS,
        "the resources have over {} fields in all",
        Source::MAX_ITEMS
    );
    let source = |(index, resource): (usize, &Any)| {
        let is_ours = resource.type_url.rsplit('/').next() == Some(&RateLimitConfig::full_name());
        ensure!(is_ours, "resource {index} is a {:?}", resource.type_url);
        let mut config = RateLimitConfig::decode(&resource.value[..])
            .with_context(|| format!("resource {index}"))?;
        let name = format!("resource {index} {:?}", std::mem::take(&mut config.name));
        Ok(Source { name: name.into(), text: json::as_written(&config)? })
    };
    compile(resources.iter().enumerate().map(source).collect::<Result<_>>()?)
}
