image:
  # No image is published: build deploy/Dockerfile, push it and name it here.
  repository: penstock
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # [{ name: NAME }]

# More than one needs redis.url, or a store named `default`.
replicas: 1

# The policy's text: --set-file policy=FILE. A change is reloaded with no restart.
policy: |
  domain: api
  keys:
    remote_address: { type: address }
  descriptors:
    - key: remote_address
      rate_limit: { name: per-address, algorithm: token_bucket, limit: 10, per: 1s, burst: 100 }
# A ConfigMap of your own, whose *.yaml keys are served in place of `policy`.
policyConfigMap: ""
# Each team's ConfigMap, by the team's name. Each is served as a directory of its own, as with --recursive.
# Set `policy` to "" to serve only these.
teams: {} # { orders: orders-limits }

# The items of --callers-file. With none, every caller may do everything. A change is reloaded with no restart.
callers: []
#  - { san: "spiffe://mesh/ns/orders/*", domains: [orders], may: [check, settle] }
#  - { tokenSecret: gateway, tokenKey: token, domains: ["*"], may: [check] } # in place of token_file

redis:
  # As for --redis, and without the password, since it shows in the pod. Empty: budgets in memory.
  url: ""
  passwordSecret: ""
  passwordKey: password
  # These need a rediss URL.
  tls:
    caSecret: "" # ca.crt; by default the system's roots
    clientSecret: "" # tls.crt and tls.key, for mutual TLS
    serverName: ""

# Named stores, by the name that limits give as `store`. One named `default` takes the place of `redis`.
stores: {}
#  ledger:
#    urlSecret: ledger # holds the whole URL, which is read at start; or give `url`, without a password
#    urlKey: url
#    passwordSecret: ""
#    passwordKey: password
#    caSecret: "" # these three as under redis.tls
#    clientSecret: ""
#    serverName: ""

# Where the events of limits with `notify` go.
webhook:
  secret: "" # holds `url`, which is read at start, and `secret`, which signs the events
  caSecret: "" # ca.crt; by default the system's roots

# For the gRPC listener, and for each other listener whose `tls` is true.
tls:
  secret: "" # tls.crt and tls.key
  clientCaSecret: "" # ca.crt: callers must show a certificate from it
  clientSans: [] # and it must carry one of these

admin:
  # With either secret the admin listener is open to the cluster. Without, it stays on loopback.
  tokenSecret: ""
  tokenKey: token
  usersSecret: "" # as for --admin-users-file
  usersKey: users
  tls: false

http:
  enabled: true
  # The JSON routes spend and refund. While this is false they stay on loopback.
  expose: false
  tls: false

metrics:
  # Not with tls.clientCaSecret, since the kubelet's probes show no certificate.
  tls: false

# Each list holds a NetworkPolicy's peers. Only they reach that port, so an empty list closes it.
networkPolicy:
  enabled: false
  grpc: [] # [{ namespaceSelector: { matchLabels: { kubernetes.io/metadata.name: gateway } } }]
  http: []
  admin: []
  metrics: []

bindAddress: 0.0.0.0 # "[::]" for IPv6
ports: { grpc: 8081, http: 8080, metrics: 9090, admin: 6070 }

# The pod's grace period is the sum of these, and five seconds.
drain:
  delaySeconds: 10 # longer than callers take to notice that a pod is going
  timeoutSeconds: 8

logFormat: json
extraArgs: [] # [--on-store-failure=local]
extraEnv: []

# The most threads that a replica uses. With no CPU limit, which would stall calls, it would be the node's count.
threads: 2
resources:
  requests: { cpu: 500m, memory: 128Mi }
  limits: { memory: 512Mi }

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilization: 70

# Made only for more than one replica.
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  tlsConfig: {} # for metrics.tls
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
