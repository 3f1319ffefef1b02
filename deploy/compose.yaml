# RabbitMQ, the coordinator and the pool's workers. docs/deployment.md lists what .env may set.
name: fedq

x-fedq: &fedq
  image: ${IMAGE:-fedq}:cpu
  pull_policy: never
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: {driver: local} # It rotates.

x-server: &server
  <<: *fedq
  restart: unless-stopped
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9470/readyz')"]
    interval: 10s
    start_period: 5m

x-administrator: &administrator
  FEDQ_BROKER: amqp://admin:${BROKER_PASSWORD:?put a random one in .env}@broker/

services:
  broker:
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.3-management}
    hostname: broker # RabbitMQ finds its data by this name.
    restart: unless-stopped
    logging: {driver: local}
    environment:
      RABBITMQ_DEFAULT_USER: admin
      RABBITMQ_DEFAULT_PASS: ${BROKER_PASSWORD:?put a random one in .env}
    ports: ["${BROKER_BIND:-127.0.0.1}:${BROKER_PORT:-5672}:5672"]
    volumes: [broker:/var/lib/rabbitmq]
    healthcheck:
      # rabbitmq-diagnostics would start an Erlang machine for every check.
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/5672 </dev/tcp/127.0.0.1/15672"]
      interval: 3s
      start_period: 5m

  coordinator:
    <<: *server
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, EXTRAS, WHEELS]
    command: [coordinator]
    environment:
      <<: *administrator
      FEDQ_ADMIN: admin
      FEDQ_SITE: ${SITES:-}
      FEDQ_STATE: /var/lib/fedq
      FEDQ_METRICS: 0.0.0.0:9470
      FEDQ_STATUS_PAGE: 0.0.0.0:8470
    ports: ["127.0.0.1:${STATUS_PORT:-8470}:8470"] # The page has no login.
    volumes: [state:/var/lib/fedq]
    depends_on:
      broker: {condition: service_healthy}

  # Workers run other people's models, so they get a broker user that can do nothing else.
  pool-credentials:
    <<: *fedq
    command: [site, add, pool, --out, pool.toml]
    environment: *administrator
    volumes: [pool:/site]
    depends_on:
      broker: {condition: service_healthy}

  worker:
    <<: *server
    command: [worker]
    environment:
      FEDQ_CONFIG: pool.toml
      FEDQ_GRACE: "25"
      FEDQ_METRICS: 0.0.0.0:9470
    stop_grace_period: 40s
    scale: ${WORKERS:-2}
    volumes: [pool:/site:ro]
    depends_on:
      pool-credentials: {condition: service_completed_successfully}

  # What ./admin runs.
  admin:
    <<: *fedq
    profiles: [admin]
    environment:
      <<: *administrator
      FEDQ_PUBLIC_URL: amqp://${BROKER_HOST:-127.0.0.1}:${BROKER_PORT:-5672}

volumes:
  broker:
  state:
  pool:
