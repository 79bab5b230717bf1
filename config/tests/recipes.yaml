tests:
  - name: only failed logins count
    steps:
      - { call: recipes login=ada, times: 5, id: successes }
      - { settle: successes, cost: 0 }
      - { call: recipes login=ada, times: 6, allowed: 5, denied_by: failures, retry_after: 15m }
      - { call: recipes login=ADA, denied_by: failures }

  - name: the month ends at midnight in New York
    start: 2027-01-31T23:59:00-05:00
    steps:
      - { call: "recipes plan=free,customer=c", times: 1001, allowed: 1000, retry_after: 1m }
      - { call: "recipes plan=pro,customer=c", remaining: 98999 }
      - { wait: 1m }
      - { call: "recipes plan=free,customer=c", remaining: 999 }
      - { call: "recipes plan=gold,customer=c", remaining: 998 }
