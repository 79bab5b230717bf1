# Envoy in front of one service, limited by config/starter.yaml.
#   envoy -c deploy/envoy.yaml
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
                # Otherwise `remote_address` is whatever the client writes in X-Forwarded-For.
                use_remote_address: true
                # Otherwise //login and /%6cogin miss the route for /login, and so its limit.
                normalize_path: true
                merge_slashes: true
                access_log:
                  - name: envoy.access_loggers.stdout
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
                      log_format:
                        json_format:
                          time: "%START_TIME%"
                          remote_address: "%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%"
                          path: "%REQ(:PATH)%"
                          status: "%RESPONSE_CODE%"
                          denied_by: "%DYNAMIC_METADATA(envoy.filters.http.ratelimit:denied_by)%"
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      # Each item makes one descriptor. One whose header is missing is not sent,
                      # so the address limit is there for callers who leave headers out.
                      rate_limits:
                        - &address
                          actions: [{ remote_address: {} }]
                        - actions:
                            - request_headers: { header_name: x-api-key, descriptor_key: api_key }
                      routes:
                        - match: { path: /login }
                          route:
                            cluster: service
                            # A route's own list replaces the host's.
                            rate_limits:
                              - *address
                              - actions:
                                  - generic_key: { descriptor_key: route, descriptor_value: /login }
                                  - request_headers: { header_name: x-account, descriptor_key: account }
                        - match: { prefix: / }
                          route: { cluster: service }
                http_filters:
                  - name: envoy.filters.http.ratelimit
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit
                      domain: api
                      timeout: 0.02s
                      # What Envoy does when Penstock itself gives no answer: allow, or 500 if true.
                      failure_mode_deny: false
                      rate_limit_service:
                        transport_api_version: V3
                        grpc_service: { envoy_grpc: { cluster_name: penstock } }
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: penstock
      type: STRICT_DNS
      # A draining replica reports NOT_SERVING for --drain-delay before it stops listening.
      health_checks:
        - grpc_health_check: {}
          interval: 0.5s
          no_traffic_interval: 0.5s
          timeout: 2s
          unhealthy_threshold: 1
          healthy_threshold: 1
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
