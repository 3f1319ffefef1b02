apiVersion: 1
providers:
  - name: fedq
    type: file
    options: {path: /etc/grafana/dashboards}
