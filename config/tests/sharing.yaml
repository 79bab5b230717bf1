tests:
  - name: a tenant that has had its share waits, and another does not
    steps:
      - { call: sharing tenant=ada, cost: 10000, times: 70, allowed: 66, shortage: share }
      - { call: sharing tenant=acme, cost: 10000 }
  - name: batch calls are shed first, and an overloaded service gets fewer calls
    steps:
      - { call: "sharing service=search,lane=batch", times: 121, allowed: 120, id: batch }
      - { call: sharing service=search, remaining: 79 }
      - { settle: batch, overloaded: true }
      - { call: sharing service=search, times: 200, allowed: 4 }
  - name: an unknown lane is limited like batch
    steps:
      - { call: "sharing service=search,lane=bacth", times: 121, allowed: 120 }
