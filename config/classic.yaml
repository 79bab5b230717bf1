# A file for envoyproxy/ratelimit loads as it is. A limit with no `algorithm` behaves as it does
# there: a fixed window that counts denied calls too.
domain: storage

# The one addition to that format. Without it, //thumbnails/a would miss its rule.
keys:
  path: { type: path }

descriptors:
  - key: tenant
    rate_limit:
      name: per-tenant
      unit: minute
      requests_per_unit: 600

  # When a call carries this descriptor too, it takes the place of the limit above.
  - key: tier
    value: archive
    descriptors:
      - key: tenant
        rate_limit:
          replaces:
            - name: per-tenant
          unit: hour
          requests_per_unit: 100000

  # Every path under /thumbnails/ draws on one budget.
  - key: path
    value: /thumbnails/*
    share_threshold: true
    rate_limit:
      unit: second
      requests_per_unit: 200
