# Envoy billing calls to an LLM under config/billing/llm.yaml: see docs/ai-gateways.md.
# Start it in the folder that holds deploy/, where it finds its two Lua files:
#   envoy -c deploy/envoy-llm.yaml
# It listens on 10000, asks your authentication service on 9001 and Penstock on 8081,
# and forwards to an OpenAI or Anthropic API on 9000.
static_resources:
  listeners:
    - address: { socket_address: { address: 127.0.0.1, port_value: 10000 } }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: ingress
                # No client can pass as internal, and so order retries that would not be billed.
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: service
                      domains: ["*"]
                      routes:
                        # Only these calls report their own usage. Any other gets 404.
                        - match:
                            safe_regex: { regex: "/v1/(chat/completions|responses|messages)" }
                            headers: [{ name: ":method", string_match: { exact: POST } }]
                          # A call ends within the policy's `hold`, and may be silent until then.
                          route: { cluster: service, timeout: 590s, idle_timeout: 590s }
                          # The usage cannot be read from a compressed reply.
                          request_headers_to_add:
                            - header: { key: accept-encoding, value: identity }
                              append_action: OVERWRITE_IF_EXISTS_OR_ADD
                          typed_per_filter_config:
                            envoy.filters.http.ratelimit:
                              "@type": type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute
                              rate_limits:
                                # The owner comes from the authentication service, and never from the client's headers.
                                - actions:
                                    - metadata:
                                        descriptor_key: org
                                        metadata_key: { key: envoy.filters.http.ext_authz, path: [{ key: x-org }] }
                                    - metadata:
                                        descriptor_key: since
                                        metadata_key: { key: envoy.filters.http.ext_authz, path: [{ key: x-since }] }
                                    - metadata:
                                        descriptor_key: team
                                        metadata_key: { key: envoy.filters.http.ext_authz, path: [{ key: x-team }] }
                                    - metadata:
                                        descriptor_key: key
                                        metadata_key: { key: envoy.filters.http.ext_authz, path: [{ key: x-key-id }] }
                                # The estimates, which no client can lower.
                                - actions: &input
                                    - generic_key: { descriptor_key: penstock.amount, descriptor_value: input_tokens }
                                  hits_addend: { number: 1000 }
                                - actions: &output
                                    - generic_key: { descriptor_key: penstock.amount, descriptor_value: output_tokens }
                                  hits_addend: { number: 4000 }
                                # When the call ends. An amount that usage.lua has not given keeps its estimate.
                                - apply_on_stream_done: true
                                  actions:
                                    - metadata:
                                        descriptor_key: penstock.settle
                                        metadata_key: { key: envoy.filters.http.ratelimit, path: [{ key: reservation }] }
                                - apply_on_stream_done: true
                                  actions: *input
                                  hits_addend: { format: "%DYNAMIC_METADATA(llm:usage:input_tokens)%" }
                                - apply_on_stream_done: true
                                  actions: *output
                                  hits_addend: { format: "%DYNAMIC_METADATA(llm:usage:output_tokens)%" }
                        - match: { prefix: / }
                          direct_response: { status: 404 }
                          typed_per_filter_config:
                            envoy.filters.http.ext_authz: &off
                              "@type": type.googleapis.com/envoy.config.route.v3.FilterConfig
                              disabled: true
                            owner: *off
                http_filters:
                  # The service gets the client's key. It answers 200 with the owner in four headers, or refuses the call.
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      allowed_headers: { patterns: [{ exact: authorization }, { exact: x-api-key }] }
                      status_on_error: { code: ServiceUnavailable }
                      http_service:
                        server_uri: { uri: "http://authentication", cluster: authentication, timeout: 1s }
                        authorization_response:
                          dynamic_metadata_from_headers: &owner
                            patterns: [{ exact: x-org }, { exact: x-since }, { exact: x-team }, { exact: x-key-id }]
                          allowed_upstream_headers: *owner
                  - name: owner
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code: { filename: deploy/llm/owner.lua }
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
                  - name: usage
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code: { filename: deploy/llm/usage.lua }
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
    - name: authentication
      type: STRICT_DNS
      load_assignment:
        cluster_name: authentication
        endpoints:
          - lb_endpoints:
              - endpoint: { address: { socket_address: { address: 127.0.0.1, port_value: 9001 } } }
