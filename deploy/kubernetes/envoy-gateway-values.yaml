# Values for Envoy Gateway's own chart. It then runs Penstock's image, as /bin/ratelimit, in place
# of envoyproxy/ratelimit, and sends it the limits of every BackendTrafficPolicy.
config:
  envoyGateway:
    provider:
      type: Kubernetes
      kubernetes:
        rateLimitDeployment:
          replicas: 2
          container:
            image: penstock:0.3.0 # as you pushed it
    rateLimit:
      backend:
        type: Redis
        redis:
          url: redis.redis.svc.cluster.local:6379
