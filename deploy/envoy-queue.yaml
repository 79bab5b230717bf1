# Envoy smoothing batch traffic through the leaky bucket of config/queue.yaml.
#   envoy -c deploy/envoy-queue.yaml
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
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      rate_limits:
                        - actions:
                            - request_headers: { header_name: x-job, descriptor_key: batch_job }
                      routes:
                        # A call that names no job would not be queued.
                        - match: { prefix: /, headers: [{ name: x-job, present_match: false }] }
                          direct_response: { status: 400, body: { inline_string: "x-job is missing\n" } }
                        - match: { prefix: / }
                          route: { cluster: service }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: jobs
                      # Above `max_delay`. At the default of 20 ms, a call that would have to wait
                      # longer than that is denied instead of queued.
                      timeout: 2.5s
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
