global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: consumer
    dns_sd_configs:
      - {names: [consumer], type: A, port: 8080, refresh_interval: 5s}
