global:
  scrape_interval: 5s

scrape_configs:
  - job_name: coordinator
    static_configs:
      - targets: [coordinator:9470]

  # Docker answers this name with the address of every replica.
  - job_name: worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9470, refresh_interval: 5s}
