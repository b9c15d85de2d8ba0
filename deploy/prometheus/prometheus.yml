# The orchestrator lists every service, so a new replica is scraped by itself.
# `credentials` is the `read` folder from `oarlock credentials`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: oarlock
    scheme: https
    tls_config: {ca_file: credentials/ca.pem, server_name: oarlock}
    authorization: {credentials_file: credentials/token}
    http_sd_configs:
      - url: https://orchestrator:7401/targets
        refresh_interval: 15s
        tls_config: {ca_file: credentials/ca.pem, server_name: oarlock}
        authorization: {credentials_file: credentials/token}
