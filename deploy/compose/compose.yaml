# Envoy and two replicas that share Redis, serving the policies of config/.
#   docker compose -f deploy/compose/compose.yaml up --build
name: penstock

services:
  envoy:
    image: envoyproxy/envoy:v1.40-latest
    volumes: ["./envoy.yaml:/etc/envoy/envoy.yaml:ro"]
    ports: ["127.0.0.1:10000:10000"]
    depends_on: [penstock, upstream]

  upstream:
    image: nginx:stable-alpine

  penstock:
    build: { context: ../.., dockerfile: deploy/Dockerfile, args: { PGO: "false" } }
    deploy: { replicas: 2 }
    environment:
      PENSTOCK_REDIS: redis://redis:6379
    # The directory, since a mounted file does not follow an editor's rename.
    volumes: ["../../config:/etc/penstock/policy:ro"]
    read_only: true
    cap_drop: [ALL]
    # Longer than --drain-delay and --drain-timeout together.
    stop_grace_period: 15s
    depends_on: [redis]

  redis:
    image: redis:8-alpine
    command: [redis-server, --maxmemory-policy, noeviction]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/deploy/compose/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["..:/deploy:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/dashboard.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/penstock.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/penstock.yaml:ro
      - ../grafana:/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
