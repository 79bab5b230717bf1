//! A control plane and a trace collector for the server to talk to.

use std::{net::SocketAddr, sync::Arc, thread};

use futures_util::{StreamExt, stream::BoxStream};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, ExportTraceServiceResponse,
    trace_service_server::{TraceService, TraceServiceServer},
};
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;
use tonic::{
    Request, Response, Status, Streaming,
    transport::{Server, ServerTlsConfig, server::Router},
};

use super::{
    client::wire::{
        envoy::service::discovery::v3::{
            DiscoveryRequest, DiscoveryResponse,
            aggregated_discovery_service_server::{
                AggregatedDiscoveryService, AggregatedDiscoveryServiceServer,
            },
        },
        ratelimit::config::ratelimit::v3::RateLimitConfig,
    },
    process::{eventually, free_port},
};

pub const POLICY_TYPE: &str = "type.googleapis.com/ratelimit.config.ratelimit.v3.RateLimitConfig";

/// Serves on a runtime of its own, so that dropping this cuts every connection as a crash would.
pub struct Serving(Option<(tokio::sync::oneshot::Sender<()>, thread::JoinHandle<()>)>);

impl Serving {
    fn start(port: u16, router: Router) -> Self {
        let (stop, stopped) = tokio::sync::oneshot::channel();
        let address = SocketAddr::from(([127, 0, 0, 1], port));
        let thread = thread::spawn(move || {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.spawn(router.serve(address));
            runtime.block_on(stopped).ok();
        });
        eventually("a peer listens", || std::net::TcpStream::connect(address).ok());
        Self(Some((stop, thread)))
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            thread.join().ok();
        }
    }
}

#[derive(Clone)]
pub struct ControlPlane {
    latest: watch::Sender<Option<DiscoveryResponse>>,
    heard: Arc<Mutex<Vec<DiscoveryRequest>>>,
}

impl ControlPlane {
    pub fn start(port: u16, tls: Option<ServerTlsConfig>) -> (Self, Serving) {
        let plane = Self { latest: watch::Sender::new(None), heard: Arc::default() };
        let mut server =
            tls.into_iter().fold(Server::builder(), |server, tls| server.tls_config(tls).unwrap());
        (
            plane.clone(),
            Serving::start(port, server.add_service(AggregatedDiscoveryServiceServer::new(plane))),
        )
    }

    /// Gives the server's answer.
    pub fn push(&self, version: &str, config: &RateLimitConfig) -> DiscoveryRequest {
        let resources =
            vec![prost_types::Any { type_url: POLICY_TYPE.into(), value: config.encode_to_vec() }];
        let (version_info, nonce) = (version.to_owned(), format!("nonce {version}"));
        let response = DiscoveryResponse {
            version_info,
            resources,
            type_url: POLICY_TYPE.into(),
            nonce: nonce.clone(),
        };
        self.latest.send_replace(Some(response));
        self.answer_to(&nonce)
    }

    pub fn answer_to(&self, nonce: &str) -> DiscoveryRequest {
        eventually("the server answers", || {
            self.heard.lock().iter().find(|one| one.response_nonce == nonce).cloned()
        })
    }
}

#[tonic::async_trait]
impl AggregatedDiscoveryService for ControlPlane {
    type StreamAggregatedResourcesStream = BoxStream<'static, Result<DiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        call: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let (mut requests, heard, mut latest) =
            (call.into_inner(), self.heard.clone(), self.latest.subscribe());
        tokio::spawn(async move {
            while let Ok(Some(request)) = requests.message().await {
                heard.lock().push(request);
            }
        });
        latest.mark_changed();
        let changes = futures_util::stream::unfold(latest, async |mut latest| {
            latest.changed().await.ok()?;
            let response = latest.borrow_and_update().clone();
            Some((futures_util::stream::iter(response.map(Ok)), latest))
        });
        Ok(Response::new(changes.flatten().boxed()))
    }
}

#[derive(Clone, Default)]
pub struct Collector(pub Arc<Mutex<Vec<ExportTraceServiceRequest>>>);

impl Collector {
    pub fn start() -> (Self, u16, Serving) {
        let (collector, port) = (Self::default(), free_port());
        (
            collector.clone(),
            port,
            Serving::start(port, Server::builder().add_service(TraceServiceServer::new(collector))),
        )
    }
}

#[tonic::async_trait]
impl TraceService for Collector {
    async fn export(
        &self,
        call: Request<ExportTraceServiceRequest>,
    ) -> Result<Response<ExportTraceServiceResponse>, Status> {
        self.0.lock().push(call.into_inner());
        Ok(Response::new(ExportTraceServiceResponse::default()))
    }
}
