//! Routes a gRPC call to its service.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
};

use http::{Request, Response};
use hyper::body::Incoming;
use tonic::{Code, Status, body::Body, codec::CompressionEncoding::Gzip, codegen::Service};
use tonic_health::{pb::health_server::HealthServer, server::HealthService};
use tower::util::BoxCloneSyncService;

use super::{
    Readiness, bounded_body::BoundedBody, direct::DirectService, envoy::EnvoyService,
    permission::Permission,
};
use crate::{
    limiter::Limiter,
    proto::{self, rls::rate_limit_service_server as envoy, v1::limiter_server as direct},
    telemetry::Shed,
};

type Answer = futures_util::future::BoxFuture<'static, Result<Response<Body>, Infallible>>;

type Reflection = BoxCloneSyncService<Request<Incoming>, Response<Body>, Infallible>;

/// A reflection request holds only one name. The limit is low because the memory pool does not cover it.
const MAX_REFLECTION_BYTES: usize = 16 << 10;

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
            |request: Request<_>| request.map(|body| BoundedBody::grpc(body, self.limiter.clone()));
        if is_for(&request, "grpc.health.v1.Health") {
            self.health.clone().call(bound(request))
        } else if request.uri().path().starts_with("/grpc.reflection.") {
            Box::pin(reflect(request))
        } else if let Err(status) =
            Permission::check_any(&self.limiter.shared, request.extensions())
        {
            Box::pin(std::future::ready(Ok(status.into_http())))
        } else if is_for(&request, envoy::SERVICE_NAME) {
            self.envoy.clone().call(bound(request))
        } else if is_for(&request, direct::SERVICE_NAME) {
            self.direct.clone().call(bound(request))
        } else {
            Box::pin(std::future::ready(Ok(no_such_service())))
        }
    }

    /// Counts a call that was refused, and corrects the code for an oversized message.
    pub fn finish_response(&self, response: &mut Response<Body>) {
        let Some(status) = response.extensions().get::<Status>() else { return };
        if proto::is_pool_refusal(status) {
            self.limiter.shared.metrics.shed(Shed::LargeMessage);
        }
        let code = status.code();
        if matches!(
            code,
            Code::InvalidArgument | Code::OutOfRange | Code::Internal | Code::DeadlineExceeded
        ) {
            self.limiter.shared.metrics.invalid_calls.increment(1);
        }
        // tonic uses `OUT_OF_RANGE` for an oversized message, where other servers use `RESOURCE_EXHAUSTED`.
        if code == Code::OutOfRange {
            *response = Status::resource_exhausted(proto::MESSAGE_TOO_LARGE).into_http();
        }
    }
}

fn no_such_service() -> Response<Body> {
    Status::unimplemented("no such service").into_http()
}

fn is_for(request: &Request<Incoming>, service: &str) -> bool {
    let rest = request.uri().path().strip_prefix('/').and_then(|path| path.strip_prefix(service));
    rest.is_some_and(|method| method.starts_with('/'))
}

async fn reflect(request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    // Reflection is rare, so its index is built when first asked for.
    static SERVICES: LazyLock<[Reflection; 2]> = LazyLock::new(|| {
        const VALID: &str = "the build script wrote these descriptors";
        let v1 = reflection_index().build_v1().expect(VALID);
        let v1alpha = reflection_index().build_v1alpha().expect(VALID);
        [
            Reflection::new(v1.max_decoding_message_size(MAX_REFLECTION_BYTES)),
            Reflection::new(v1alpha.max_decoding_message_size(MAX_REFLECTION_BYTES)),
        ]
    });
    let mut service = if is_for(&request, "grpc.reflection.v1.ServerReflection") {
        SERVICES[0].clone()
    } else if is_for(&request, "grpc.reflection.v1alpha.ServerReflection") {
        SERVICES[1].clone()
    } else {
        return Ok(no_such_service());
    };
    service.call(request).await
}

fn reflection_index() -> tonic_reflection::server::Builder<'static> {
    tonic_reflection::server::Builder::configure()
        .with_service_name(envoy::SERVICE_NAME)
        .with_service_name(direct::SERVICE_NAME)
        .with_service_name("grpc.health.v1.Health")
        .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}
