# ../envoy.yaml, with the addresses of compose.yaml.
static_resources:
  listeners:
    - address: { socket_address: { address: 0.0.0.0, port_value: 10000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # Otherwise `remote_address` is whatever the client writes in X-Forwarded-For.
                use_remote_address: true
                # How many load balancers stand in front. If it is too low, all clients share the budget
                # of a balancer's address. If it is too high, a client can choose its own address.
                xff_num_trusted_hops: 0
                # So that routes, limits and the service all see one spelling of //a and /b/../a.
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
                          response_flags: "%RESPONSE_FLAGS%"
                          denied_by: "%DYNAMIC_METADATA(envoy.filters.http.ratelimit:denied_by)%"
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      # Each item makes one descriptor, and one whose header is missing is not sent.
                      # They apply to every route that has no `rate_limits` of its own.
                      rate_limits:
                        - actions: [{ remote_address: {} }]
                        - actions:
                            - request_headers: { header_name: x-api-key, descriptor_key: api_key }
                        # The policy picks out /login, since a route here would miss /LOGIN and /login/.
                        - actions:
                            - &route
                              request_headers: { header_name: ":path", descriptor_key: route }
                            - request_headers: { header_name: x-account, descriptor_key: account }
                        # Without an account, the client's address stands in for one.
                        - actions:
                            - *route
                            - header_value_match:
                                descriptor_key: missing
                                descriptor_value: account
                                headers: [{ name: x-account, present_match: false }]
                            - remote_address: {}
                      routes:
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
      dns_lookup_family: V4_ONLY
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
              - endpoint: { address: { socket_address: { address: penstock, port_value: 8081 } } }
    - name: service
      type: STRICT_DNS
      dns_lookup_family: V4_ONLY
      load_assignment:
        cluster_name: service
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: upstream, port_value: 80 } } }
