# prometheus --config.file monitoring/prometheus.yml
global:
  scrape_interval: 10s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: instar
    file_sd_configs:
      # Each `instar run` keeps this file, on Slurm and Ray too. Add a line for each run's folder: a wildcard
      # works only in a file's name.
      - files: [../runs/demo-1/targets.json]
        refresh_interval: 10s
