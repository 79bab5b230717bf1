tests:
  - name: the archive tier replaces a tenant's limit
    steps:
      - { call: storage tenant=t, times: 601, allowed: 600, denied_by: per-tenant, retry_after: 1m }
      - { call: "storage tenant=t tier=archive,tenant=t", remaining: 99999 }

  - name: thumbnails share one budget, and other paths have none
    steps:
      - { call: storage path=/thumbnails/a, times: 200 }
      - { call: storage path=//Thumbnails/b, allowed: 0 }
      - { call: storage path=/other, unmatched: true }
