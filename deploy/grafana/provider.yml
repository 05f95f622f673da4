apiVersion: 1
providers:
  - {name: dedup, type: file, options: {path: /etc/dashboards}}
