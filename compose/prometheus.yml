global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: orchestrator
    # A service's name resolves to all of its replicas.
    dns_sd_configs:
      - { names: [core, worker, subscriber], type: A, port: 9100 }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: service }
