# Tests for the examples beside this directory: penstock test --config config config/tests
tests:
  - name: a fourth login waits, in any spelling
    steps:
      - { call: "api route=/login,account=ada", times: 3, remaining: 0 }
      - { wait: 5m }
      - { call: "api route=/Login/,account=ADA", denied_by: login, retry_after: 10m }
      - { wait: 10m }
      - { call: "api route=/login,account=ada" }

  - name: logins that name no account are limited by address
    steps:
      - { call: "api route=/login,missing=account,remote_address=198.51.100.7", times: 4, allowed: 3 }

  - name: an IPv6 network is one caller, and a private address is limited too
    steps:
      - { call: "api remote_address=2001:db8::1", times: 101, allowed: 100, retry_after: 100ms }
      - { call: "api remote_address=[2001:db8::2]:443", denied_by: per-address }
      - { call: api remote_address=10.1.2.3, times: 101, allowed: 100 }

  - name: a key that keeps to its pace still meets its daily quota
    steps:
      - { call: api api_key=k1, times: 50001, every: 500ms, allowed: 50000, denied_by: daily }
