# docker compose up                       the demo, on RabbitMQ and Redis
# docker compose --profile monitoring up  with steady traffic, Prometheus and Grafana
# docker compose up payments              the payments example
name: watermill-dedup

x-health: &health
  interval: 2s
  timeout: 5s
  retries: 60

x-service: &service
  build: .
  healthcheck:
    <<: *health
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8080/healthz"]

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq
    user: rabbitmq # a health check run as root could create the Erlang cookie first
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    healthcheck:
      <<: *health
      test: [CMD, rabbitmq-diagnostics, -q, check_port_listener, "5672"]

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory, 256mb, --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -p, "6379", ping]

  consumer:
    <<: *service
    command: [demo, -amqp, "amqp://guest:guest@rabbitmq:5672/", -redis, "redis://redis:6379", -listen, "0.0.0.0:8080"]
    deploy: {replicas: 2}
    stop_grace_period: 35s
    depends_on:
      rabbitmq: {condition: service_healthy}
      redis: {condition: service_healthy}

  demo:
    build: .
    command: [demo, -amqp, "amqp://guest:guest@rabbitmq:5672/"]
    depends_on:
      consumer: {condition: service_healthy}

  traffic:
    profiles: [monitoring]
    build: .
    command: [demo, -amqp, "amqp://guest:guest@rabbitmq:5672/", -orders, "100", -rounds, "720", -pause, 4s]
    depends_on:
      consumer: {condition: service_healthy}

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/dedup.json
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/dedup.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/dashboards/dedup.json:ro
    depends_on: [prometheus]

  postgres:
    profiles: [payments]
    image: postgres:17
    environment: {POSTGRES_USER: shop, POSTGRES_PASSWORD: shop}
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, shop]

  provider:
    <<: *service
    profiles: [payments]
    command: [payments, -provider-only, -listen, "0.0.0.0:8080", -callback, "http://payments:8080/callbacks/payment"]
    environment: {PROVIDER_SECRET: local}
    ports: ["127.0.0.1:8081:8080"]

  payments:
    <<: *service
    profiles: [payments]
    command:
      - payments
      - -listen=0.0.0.0:8080
      - -postgres=postgres://shop:shop@postgres:5432/shop?sslmode=disable
      - -redis=redis:6379
      - -amqp=amqp://guest:guest@rabbitmq:5672/
      - -provider=http://provider:8080
    environment: {PROVIDER_SECRET: local}
    ports: ["127.0.0.1:8080:8080"]
    stop_grace_period: 35s
    depends_on:
      postgres: {condition: service_healthy}
      provider: {condition: service_healthy}
      rabbitmq: {condition: service_healthy}
      redis: {condition: service_healthy}
