# Every service on one machine, running the demo's app. Run ./make-secrets.sh first. See docs/deployment.md.
name: heartbeat-orchestrator

x-environment: &environment
  ORCHESTRATOR_DATABASE_URL: postgresql://orchestrator@postgres:5432/orchestrator
  PGPASSWORD: &postgres-password ${POSTGRES_PASSWORD:?Run compose/make-secrets.sh}
  ORCHESTRATOR_KAFKA_SERVERS: kafka:19092
  VENDOR_URL: http://vendor:8900

x-ours: &ours
  build: ..
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: *environment

x-checked: &checked
  interval: 5s
  timeout: 10s
  retries: 6
  start_period: 30s

x-service: &service
  <<: *ours
  restart: unless-stopped
  stop_grace_period: 40s # ORCHESTRATOR_SHUTDOWN_GRACE, and time for the last commits
  depends_on:
    seed: { condition: service_completed_successfully }
  healthcheck:
    <<: *checked
    test: [CMD, python, -c, &fetch "import sys, urllib.request as r; r.urlopen(sys.argv[1])", "http://127.0.0.1:9100/readyz"]

services:
  postgres:
    image: postgres:17
    command: [postgres, -c, max_connections=200]
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: orchestrator
      POSTGRES_PASSWORD: *postgres-password
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *checked
      # Over TCP, since the server that initialises the volume listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=orchestrator]

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      CLUSTER_ID: aGVhcnRiZWF0LWNvbXBvcw
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      <<: *checked
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s

  migrate:
    <<: *ours
    command: [orchestrator, migrate]
    depends_on:
      postgres: { condition: service_healthy }
      kafka: { condition: service_healthy }

  seed:
    <<: *ours
    command: [python, -m, orchestrator.demo.seed, --accounts, "10000"]
    depends_on:
      migrate: { condition: service_completed_successfully }

  vendor:
    <<: *ours
    command: [python, -m, orchestrator.demo.vendor, --host, 0.0.0.0, --port, "8900"]
    restart: unless-stopped
    environment: {}
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8900/health"]

  core:
    <<: *service
    command: [orchestrator, core, --schedules, schedules.toml, --host, 0.0.0.0, --port, "9100"]
    volumes: ["./schedules.toml:/app/schedules.toml:ro"]

  worker:
    <<: *service
    command: [orchestrator, worker, "orchestrator.demo.app:app", --host, 0.0.0.0, --port, "9100"]
    deploy: { replicas: 2 }

  subscriber:
    <<: *service
    command: [orchestrator, subscriber, "orchestrator.demo.app:app", --host, 0.0.0.0, --port, "9100"]

  console:
    <<: *service
    command: [orchestrator, console, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *environment
      ORCHESTRATOR_CONSOLE_TOKEN: ${CONSOLE_TOKEN:?Run compose/make-secrets.sh}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *checked
      test: [CMD, python, -c, *fetch, "http://127.0.0.1:8080/readyz"]

  prometheus:
    image: prom/prometheus:v3.5.0
    profiles: [monitoring]
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  grafana:
    image: grafana/grafana:12.1.0
    profiles: [monitoring]
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?Run compose/make-secrets.sh}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/orchestrator.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/orchestrator.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/orchestrator.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/orchestrator.json:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *checked
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  postgres:
  kafka:
  prometheus:
  grafana:
