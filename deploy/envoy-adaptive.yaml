# Envoy shedding load under the adaptive limit of config/sharing.yaml: see docs/sharing.md.
#   envoy -c deploy/envoy-adaptive.yaml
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
                        - match: { prefix: /batch, case_sensitive: false }
                          route: { cluster: service }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                - actions:
                                    - &service
                                      generic_key: { descriptor_key: service, descriptor_value: search }
                                    - generic_key: { descriptor_key: lane, descriptor_value: batch }
                                # After the response, these two go in one call. This one frees the slot.
                                - &settle
                                  apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.settle
                                        source: DYNAMIC
                                        metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                # This one tells how the call ended. Taking its value from the reservation
                                # keeps it from being sent after a denial.
                                - &status
                                  apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.status
                                        source: DYNAMIC
                                        metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                  hits_addend: { format: "%RESPONSE_CODE%" }
                        - match: { prefix: / }
                          route: { cluster: service }
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits: [{ actions: [*service] }, *settle, *status]
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: sharing
                      timeout: 0.02s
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
