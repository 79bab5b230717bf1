global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [../prometheus/alerts.yaml]

scrape_configs:
  - job_name: penstock
    # The name resolves to every replica.
    dns_sd_configs:
      - { names: [penstock], type: A, port: 9090, refresh_interval: 5s }
