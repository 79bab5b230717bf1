//! Routes a gRPC call to its service.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use hyper::body::Incoming;
use tonic::{Code, Status, body::Body, codec::CompressionEncoding::Gzip, codegen::Service};
use tonic_health::{pb::health_server::HealthServer, server::HealthService};

use super::{Readiness, bounded_body::BoundedBody, direct::DirectService, envoy::EnvoyService};
use crate::{
    limiter::Limiter,
    proto::{self, rls::rate_limit_service_server as envoy, v1::limiter_server as direct},
};

type Answer = futures_util::future::BoxFuture<'static, Result<Response<Body>, Infallible>>;

pub struct GrpcApi {
    limiter: Arc<Limiter>,
    envoy: envoy::RateLimitServiceServer<EnvoyService>,
    direct: direct::LimiterServer<DirectService>,
    health: HealthServer<HealthService>,
}

impl GrpcApi {
    pub fn new(service: EnvoyService, readiness: &Readiness) -> Self {
        let limiter = service.limiter.clone();
        Self {
            envoy: envoy::RateLimitServiceServer::new(service)
                .accept_compressed(Gzip)
                .max_decoding_message_size(proto::MAX_MESSAGE_BYTES),
            direct: direct::LimiterServer::new(DirectService(limiter.clone()))
                .accept_compressed(Gzip)
                .max_decoding_message_size(proto::MAX_MESSAGE_BYTES),
            health: HealthServer::new(HealthService::from_health_reporter(
                readiness.reporter.clone(),
            ))
            .accept_compressed(Gzip),
            limiter,
        }
    }

    /// Not `async`, so that each call's task holds a pointer rather than room for every service.
    pub fn call(&self, request: Request<Incoming>) -> Answer {
        let bound =
            |request: Request<_>| request.map(|body| BoundedBody::new(body, self.limiter.clone()));
        if is_for(&request, envoy::SERVICE_NAME) {
            self.envoy.clone().call(bound(request))
        } else if is_for(&request, direct::SERVICE_NAME) {
            self.direct.clone().call(bound(request))
        } else if is_for(&request, "grpc.health.v1.Health") {
            self.health.clone().call(bound(request))
        } else {
            Box::pin(reflect(request))
        }
    }

    /// Counts a call that was refused as invalid, and corrects the code for an oversized message.
    pub fn finish_response(&self, response: &mut Response<Body>) {
        let Some(code) = response.extensions().get().map(Status::code) else { return };
        if matches!(
            code,
            Code::InvalidArgument | Code::OutOfRange | Code::Internal | Code::DeadlineExceeded
        ) {
            self.limiter.shared.metrics.invalid_calls.increment(1);
        }
        // tonic's code for a message that is too large; other gRPC servers use this one.
        if code == Code::OutOfRange {
            *response = Status::resource_exhausted(proto::MESSAGE_TOO_LARGE).into_http();
        }
    }
}

fn is_for(request: &Request<Incoming>, service: &str) -> bool {
    let rest = request.uri().path().strip_prefix('/').and_then(|path| path.strip_prefix(service));
    rest.is_some_and(|method| method.starts_with('/'))
}

/// Reflection is rare, so its index is built when asked for.
async fn reflect(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    let index = tonic_reflection::server::Builder::configure()
        .with_service_name(envoy::SERVICE_NAME)
        .with_service_name(direct::SERVICE_NAME)
        .with_service_name("grpc.health.v1.Health")
        .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET);
    let answer = if is_for(&request, "grpc.reflection.v1.ServerReflection") {
        index.build_v1().map(|mut v1| v1.call(request))
    } else if is_for(&request, "grpc.reflection.v1alpha.ServerReflection") {
        index.build_v1alpha().map(|mut v1alpha| v1alpha.call(request))
    } else {
        return Ok(Status::unimplemented("no such service").into_http());
    };
    match answer {
        Ok(answer) => answer.await,
        Err(error) => Ok(Status::internal(error.to_string()).into_http()),
    }
}
