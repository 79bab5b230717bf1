# A starter policy. Check it with `penstock validate FILE`, serve it with
# `penstock serve --config FILE`.
#
# A caller sends a domain and descriptors. A descriptor is a list of key=value entries, matched
# against these rules level by level. One that matches no rule is allowed.
domain: api

# One caller has one budget, however it is spelt: with any port, anywhere in its IPv6 /64, in any
# letter case. A route is the same as /login, /LOGIN/ and //login.
keys:
  route: { type: path }
  remote_address: { type: address }
  account: { type: caseless }

# Limits that several rules can use by name.
policies:
  # Never more than 3 attempts in any 15 minutes, and none while Redis is away.
  login: { algorithm: sliding_log, limit: 3, per: 15m, on_store_failure: closed }

descriptors:
  # Each client address may send bursts of 100, then 10 requests a second.
  - key: remote_address
    rate_limit: { name: per-address, algorithm: token_bucket, limit: 10, per: 1s, burst: 100 }

  # A more specific rule wins, so this would exempt an office. Never exempt the network of a load
  # balancer: until the proxy is told to trust it, every client has its address.
  # - { key: remote_address, cidr: 192.0.2.0/24, rate_limit: { unlimited: true } }

  # Matches [route=/login, account=ANY]. Each account has its own budget.
  - key: route
    value: /login
    descriptors:
      - key: account
        policy: login
      # Envoy sends this for a login that names no account. Then each address has that budget.
      - key: missing
        value: account
        descriptors:
          - key: remote_address
            policy: login

  # Both limits must pass, and a denied call is charged to neither.
  - key: api_key
    redact: true # the log shows a digest of the key
    rate_limits:
      - { name: burst, algorithm: token_bucket, limit: 2, per: 1s, burst: 120 }
      - { name: daily, algorithm: fixed_window, limit: 50000, per: 1d }

# How a request through nginx, Caddy or Traefik becomes those descriptors. Envoy makes its own.
# The client's address stands in for a header that is missing.
requests:
  - { remote_address: $address }
  - { route: $path, account: $header.x-account }
  - { api_key: $header.x-api-key }
