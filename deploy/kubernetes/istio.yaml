# Limits Istio's ingress gateway by client address and API key. It expects the chart installed as
# `penstock` in the namespace `penstock`, with a policy for the domain `api`. That policy should give
# `remote_address` the type `address`, as the chart's does, or each IPv6 address has its own budget.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: penstock-filter
  namespace: istio-system
spec:
  workloadSelector:
    labels: { istio: ingressgateway }
  configPatches:
    - applyTo: HTTP_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
              subFilter: { name: envoy.filters.http.router }
      patch:
        operation: INSERT_BEFORE
        value:
          name: envoy.filters.http.ratelimit
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
            domain: api
            timeout: 0.02s
            failure_mode_deny: false
            rate_limit_service:
              transport_api_version: V3
              grpc_service:
                envoy_grpc:
                  # Not the headless service: Istio gives that one no endpoints to balance over.
                  cluster_name: outbound|8081||penstock.penstock.svc.cluster.local
                  # The default is the cluster's name, which is no valid host.
                  authority: penstock.penstock.svc.cluster.local
---
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: penstock-descriptors
  namespace: istio-system
spec:
  workloadSelector:
    labels: { istio: ingressgateway }
  configPatches:
    - applyTo: VIRTUAL_HOST
      match: { context: GATEWAY }
      patch:
        operation: MERGE
        value:
          rate_limits:
            # Behind a load balancer, set the gateway's numTrustedProxies, or all share one address.
            - actions: [{ remote_address: {} }]
            - actions:
                - request_headers: { header_name: x-api-key, descriptor_key: api_key }
