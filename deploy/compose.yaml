# A team's servers on one machine: see docs/operations.md.
# No password is set here. `secrets` makes them once, and each service mounts only its own.
name: turnlog

x-turnlog: &turnlog
  image: turnlog:local
  pull_policy: never
  init: true
  cap_drop: [ALL]

x-after-setup: &after-setup
  postgres: {condition: service_healthy}
  logins: {condition: service_completed_successfully}

services:
  secrets:
    <<: *turnlog
    build: {context: .., dockerfile: deploy/Dockerfile}
    entrypoint: [python, -m, turnlog.cli.provision]
    command:
      - files
      - /secrets
      - --host=${TURNLOG_HOST:?set it to the name by which laptops reach this machine}
      - --port=${TURNLOG_PORT:-9093}
      - --settings=/settings/config.toml
    network_mode: none
    volumes:
      - ./settings:/settings:ro
      - authority:/secrets/authority
      - kafka-secrets:/secrets/kafka
      - postgres-secrets:/secrets/postgres
      - admin-home:/secrets/admin
      - worker-home:/secrets/worker
      - dashboard-home:/secrets/dashboard

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    depends_on:
      secrets: {condition: service_completed_successfully}
    command:
      - sh
      - -c
      - >-
        /opt/kafka/bin/kafka-storage.sh format --ignore-formatted
        --cluster-id "$$(cat /secrets/kafka/cluster-id)" --config /secrets/kafka/server.properties
        && exec /opt/kafka/bin/kafka-server-start.sh /secrets/kafka/server.properties
    ports: ["${TURNLOG_PORT:-9093}:${TURNLOG_PORT:-9093}"]
    volumes:
      - kafka-secrets:/secrets/kafka:ro
      - kafka-data:/var/lib/kafka/data
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/29092"]
      interval: 5s
      start_period: 5m

  # Makes the topics and the servers' logins, through the listener on Kafka's own loopback.
  logins:
    <<: *turnlog
    depends_on:
      kafka: {condition: service_healthy}
    entrypoint: [python, -m, turnlog.cli.provision]
    command: [kafka, /secrets]
    network_mode: service:kafka
    volumes:
      - admin-home:/secrets/admin:ro
      - worker-home:/secrets/worker:ro
      - dashboard-home:/secrets/dashboard:ro

  postgres:
    image: postgres:17
    restart: unless-stopped
    depends_on:
      secrets: {condition: service_completed_successfully}
    environment:
      POSTGRES_USER: turnlog
      POSTGRES_PASSWORD_FILE: /secrets/postgres/password
    shm_size: 256m
    volumes:
      - postgres-secrets:/secrets/postgres:ro
      - postgres-data:/var/lib/postgresql/data
    stop_grace_period: 1m
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=turnlog]
      interval: 5s
      start_period: 5m

  worker:
    <<: *turnlog
    restart: unless-stopped
    depends_on: *after-setup
    command: [worker]
    environment:
      TURNLOG_HOME: /secrets/worker
      TURNLOG_METRICS: 0.0.0.0:9464
      TURNLOG_CXDB_URL: ${TURNLOG_CXDB_URL:-}
      TURNLOG_CXDB_TOKEN: ${TURNLOG_CXDB_TOKEN:-}
    volumes:
      - ./settings:/settings:ro
      - worker-home:/secrets/worker
    deploy:
      replicas: ${TURNLOG_WORKERS:-2}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/healthz')"]
      start_period: 1m

  # It needs sign-in with OIDC, and an HTTPS proxy on this machine in front of it.
  dashboard:
    <<: *turnlog
    profiles: [dashboard]
    restart: unless-stopped
    depends_on: *after-setup
    command: [dashboard, --host=0.0.0.0, --port=8788, --no-open]
    environment:
      TURNLOG_HOME: /secrets/dashboard
      TURNLOG_OIDC_CLIENT_SECRET: ${TURNLOG_OIDC_CLIENT_SECRET:-}
    ports: ["127.0.0.1:8788:8788"]
    volumes:
      - ./settings:/settings:ro
      - dashboard-home:/secrets/dashboard

  # For commands: docker compose run --rm admin status
  admin:
    <<: *turnlog
    profiles: [admin]
    command: [status]
    environment:
      TURNLOG_HOME: /secrets/admin
    volumes:
      - ./settings:/settings:ro
      - admin-home:/secrets/admin

  # CXDB has no login, so none of its ports is published.
  cxdb:
    image: ${CXDB_IMAGE:-cxdb:latest}
    pull_policy: never
    profiles: [cxdb]
    restart: unless-stopped
    volumes:
      - cxdb-data:/data

volumes:
  authority:
  kafka-secrets:
  postgres-secrets:
  admin-home:
  worker-home:
  dashboard-home:
  kafka-data:
  postgres-data:
  cxdb-data:
