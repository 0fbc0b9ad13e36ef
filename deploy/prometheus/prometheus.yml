global:
  # Utilisation is that of the last 5 s, so a longer interval would miss short jobs.
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: podsim
    static_configs:
      - targets: ["127.0.0.1:9464"]
