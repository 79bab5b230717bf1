# Penstock as Envoy AI Gateway's quota service: see docs/ai-gateways.md.
# The gateway's chart looks for a Service of this name, and its controller sends the limits of every QuotaPolicy.
apiVersion: v1
kind: Service
metadata: { name: envoy-ai-gateway-ratelimit, namespace: envoy-gateway-system }
spec:
  selector: { app: envoy-ai-gateway-ratelimit }
  ports: [{ name: grpc, port: 8081 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: envoy-ai-gateway-ratelimit, namespace: envoy-gateway-system }
spec:
  replicas: 2
  selector:
    matchLabels: { app: envoy-ai-gateway-ratelimit }
  template:
    metadata:
      labels: { app: envoy-ai-gateway-ratelimit }
    spec:
      containers:
        - name: ratelimit
          image: penstock:0.3.0 # as you pushed it
          command: [/bin/ratelimit]
          ports: [{ name: grpc, containerPort: 8081 }]
          readinessProbe:
            httpGet: { path: /healthcheck, port: 8080 }
          env:
            - { name: REDIS_SOCKET_TYPE, value: tcp }
            - { name: REDIS_URL, value: "redis.redis.svc.cluster.local:6379" }
            - { name: USE_STATSD, value: "false" }
            - { name: CONFIG_TYPE, value: GRPC_XDS_SOTW }
            - { name: CONFIG_GRPC_XDS_NODE_ID, value: envoy-ai-gateway-ratelimit }
            - { name: CONFIG_GRPC_XDS_SERVER_URL, value: "ai-gateway-controller.envoy-ai-gateway-system.svc.cluster.local:18002" }
            # The controller may send nothing until there is a QuotaPolicy.
            - { name: FORCE_START_WITHOUT_INITIAL_CONFIG, value: "true" }
---
# 1,000 tokens a day for one model of the AIServiceBackend `openai`. The route's `modelNameOverride` must be this model.
apiVersion: aigateway.envoyproxy.io/v1alpha1
kind: QuotaPolicy
metadata: { name: openai, namespace: default }
spec:
  targetRefs: [{ group: aigateway.envoyproxy.io, kind: AIServiceBackend, name: openai }]
  perModelQuotas:
    - modelName: gpt-5
      quota:
        mode: Shared
        defaultBucket: { limit: 1000, duration: 1d }
