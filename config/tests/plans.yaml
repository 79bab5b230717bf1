tests:
  - name: an upgrade keeps what was spent
    steps:
      - { call: "plans plan=free,customer=c", times: 101, allowed: 100, denied_by: hourly }
      - { call: "plans plan=pro,customer=c", times: 60, shadow_denied: 10, remaining: 4840 }
      - { call: "plans plan=pro,customer=c,route=/export/csv", remaining: 4790 }
