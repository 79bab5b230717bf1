# Envoy in front of a provider, under the pausable limit of config/sharing.yaml: see docs/sharing.md.
#   envoy -c deploy/envoy-provider.yaml
# It listens on 10000, asks Penstock on 8081 and forwards to a provider on 9000.
static_resources:
  listeners:
    - address: { socket_address: { address: 127.0.0.1, port_value: 10000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: egress
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: provider
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          # Envoy's default of 15 s would cut off the calls that the policy allows for.
                          route: { cluster: service, timeout: 120s }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions: [{ generic_key: { descriptor_key: provider, descriptor_value: llm } }]
                                # After the response, these three go in one call. This one frees the slot.
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.settle
                                        source: DYNAMIC
                                        metadata_key: &reservation
                                          { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata: { descriptor_key: penstock.status, source: DYNAMIC, metadata_key: *reservation }
                                  hits_addend: { format: "%RESPONSE_CODE%" }
                                # Penstock reads seconds or a date, and pauses only after a 429 or a 503.
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.pause
                                        source: DYNAMIC
                                        metadata_key: { key: provider, path: [{ key: retry_after }] }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: sharing
                      timeout: 0.02s
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: penstock } }
                  # A descriptor cannot read a response's header, but it can read this copy.
                  - name: envoy.filters.http.header_to_metadata
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
                      response_rules:
                        - header: retry-after
                          on_header_present: { metadata_namespace: provider, key: retry_after }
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
