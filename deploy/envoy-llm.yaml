# Envoy metering money and tokens under config/billing/llm.yaml: see docs/metering.md.
#   envoy -c deploy/envoy-llm.yaml
# It listens on 10000, asks Penstock on 8081 and forwards to a service on 9000.
static_resources:
  listeners:
    - address: { socket_address: { address: 127.0.0.1, port_value: 10000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      routes:
                        # Your authentication sets these headers. A call without one would not be limited.
                        - match:
                            prefix: /
                            headers: [{ name: x-org }, { name: x-since }, { name: x-team }, { name: x-key-id }]
                          route: { cluster: service, timeout: 600s }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - request_headers: { header_name: x-org, descriptor_key: org }
                                    - request_headers: { header_name: x-since, descriptor_key: since }
                                    - request_headers: { header_name: x-team, descriptor_key: team }
                                    - request_headers: { header_name: x-key-id, descriptor_key: key }
                                # The estimates, which no client can lower.
                                - actions: &input
                                    - generic_key: { descriptor_key: penstock.amount, descriptor_value: input_tokens }
                                  hits_addend: { number: 1000 }
                                - actions: &output
                                    - generic_key: { descriptor_key: penstock.amount, descriptor_value: output_tokens }
                                  hits_addend: { number: 4000 }
                                # After the response. An amount whose header is missing keeps its estimate.
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.settle
                                        source: DYNAMIC
                                        metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                - { apply_on_stream_done: true, actions: *input, hits_addend: { format: "%RESP(x-input-tokens)%" } }
                                - { apply_on_stream_done: true, actions: *output, hits_addend: { format: "%RESP(x-output-tokens)%" } }
                        - match: { prefix: / }
                          direct_response: { status: 401 }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: llm
                      # A call across two stores takes several round trips, and a commit.
                      timeout: 0.25s
                      failure_mode_deny: true
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: penstock } }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: penstock
      type: STRICT_DNS
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: penstock
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 8081 } } }
    - name: service
      type: STRICT_DNS
      load_assignment:
        cluster_name: service
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9000 } } }
