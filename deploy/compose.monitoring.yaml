# Prometheus, and Grafana with fedq's dashboard.
services:
  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus

  grafana:
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.1.0}
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?put a random one in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fedq.json
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./monitoring/datasources.yaml:/etc/grafana/provisioning/datasources/fedq.yaml:ro
      - ./monitoring/dashboards.yaml:/etc/grafana/provisioning/dashboards/fedq.yaml:ro
      - ./monitoring/dashboard.json:/etc/grafana/dashboards/fedq.json:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  grafana:
