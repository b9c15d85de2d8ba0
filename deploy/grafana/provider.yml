apiVersion: 1
providers:
  - {name: Oarlock, type: file, options: {path: /etc/grafana/dashboards}}
