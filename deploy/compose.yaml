# A pod, Prometheus and Grafana: docker compose -f deploy/compose.yaml up
#
# All three share one network namespace, so they find each other on 127.0.0.1 and need the same
# configuration as without Docker. It is Prometheus's, so that the pod can be restarted in a drill.
name: podsim

services:
  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/podsim/prometheus.yml
      - --storage.tsdb.path=/prometheus
    ports:
      - 127.0.0.1:3000:3000 # Grafana
      - 127.0.0.1:8431:8431 # The pod, for tpu-info
      - 127.0.0.1:8470:8470 # The pod
      - 127.0.0.1:9090:9090 # Prometheus
      - 127.0.0.1:9464:9464 # The pod's metrics
    volumes:
      - ./prometheus:/etc/podsim:ro
      - prometheus:/prometheus

  pod:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Without TLS, since only these three and the host's loopback can reach it.
    command: podsim up --foreground --slice ${PODSIM_SLICE:-v5e-8} --state-dir /state --host 0.0.0.0 --port 8470 --no-tls
    init: true
    network_mode: service:prometheus
    restart: on-failure
    shm_size: 256m # For Ray's object store.
    stop_grace_period: 630s # The last checkpoint may take 600. The default is 10.
    tmpfs: /tmp # So that a token goes with its pod.
    volumes:
      - state:/state

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      # There is no account, and so no password. Whoever is on this machine may look and explore.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_USERS_VIEWERS_CAN_EDIT: "true"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true" # Or it downloads plugins when it starts.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/podsim/dashboards/pod.json
      GF_PATHS_PROVISIONING: /etc/podsim/provisioning
      PODSIM_DASHBOARDS: /etc/podsim/dashboards
    network_mode: service:prometheus
    volumes:
      - ./grafana:/etc/podsim:ro

volumes:
  prometheus:
  state:
