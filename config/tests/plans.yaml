tests:
  - name: an upgrade keeps what was spent
    steps:
      - { call: "plans plan=free,customer=c", times: 101, allowed: 100, denied_by: hourly }
      - { call: "plans plan=pro,customer=c", times: 60, shadow_denied: 10, remaining: 4840 }
      - { call: "plans plan=pro,customer=c,route=/export/csv", remaining: 4790 }

  - name: no plan and no route escapes the budget
    steps:
      - { call: "plans plan=gold,customer=c", remaining: 99 }
      - { call: "plans plan=free,customer=c,route=/export/csv", remaining: 98 }
      - { call: "plans plan=pro,customer=c,route=/other", remaining: 4997 }
      - { call: "plans plan=pro,customer=c,route=/Export/CSV/", remaining: 4947 }
