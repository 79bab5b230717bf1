# Envoy metering LLM calls under config/agents.yaml: see docs/metering.md.
#   envoy -c deploy/envoy-metering.yaml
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
                # Otherwise a client can write its own address in X-Forwarded-For.
                use_remote_address: true
                # Otherwise //batch and /x%2F..%2Fbatch would miss the route for /batch.
                normalize_path: true
                merge_slashes: true
                path_with_escaped_slashes_action: UNESCAPE_AND_REDIRECT
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      routes:
                        # A call must name its session. A client can make one up, so its address is limited too.
                        - match: { prefix: /, headers: [{ name: x-session, present_match: false }] }
                          direct_response: { status: 401 }
                        - match: { prefix: /batch, case_sensitive: false }
                          # A call ends within the policy's `hold`, its wait in the queue included.
                          route: { cluster: service, timeout: 570s }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &session
                                      request_headers: { header_name: x-session, descriptor_key: agent_session }
                                    - generic_key: { descriptor_key: lane, descriptor_value: batch }
                                  # The estimate, which no client can lower.
                                  hits_addend: { number: 500 }
                                - &address
                                  actions: [{ remote_address: {} }]
                                  hits_addend: { number: 500 }
                                # After the response: the actual cost, from the service's header.
                                - &settle_with_cost
                                  apply_on_stream_done: true
                                  actions: &reservation
                                    - metadata:
                                        descriptor_key: penstock.settle
                                        source: DYNAMIC
                                        metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                  hits_addend: { format: "%RESP(x-tokens)%" }
                                # If there is none, or the client hangs up, this still frees the stream.
                                - &settle
                                  apply_on_stream_done: true
                                  actions: *reservation
                        - match: { prefix: / }
                          route: { cluster: service, timeout: 570s }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - { actions: [*session], hits_addend: { number: 500 } }
                                - *address
                                - *settle_with_cost
                                - *settle
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: agents
                      # Above the `max_delay` of batch calls.
                      timeout: 21s
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: penstock } }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: penstock
      type: STRICT_DNS
      # A held call counts here, and Envoy allows a request that it has no room to ask about.
      circuit_breakers: { thresholds: [{ max_requests: 10000 }] }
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
