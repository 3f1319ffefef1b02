# Publishes amqps in place of amqp, with the files that ./certify puts in tls/.
services:
  broker:
    ports: !override ["${BROKER_BIND:-127.0.0.1}:${BROKER_PORT:-5671}:5671"]
    volumes: [./rabbitmq-tls.conf:/etc/rabbitmq/conf.d/30-tls.conf:ro]
    secrets: [certificate, key]

  admin:
    environment:
      FEDQ_PUBLIC_URL: amqps://${BROKER_HOST:-127.0.0.1}:${BROKER_PORT:-5671}?cafile=/run/secrets/ca
    secrets: [ca]

secrets:
  ca: {file: tls/ca.pem}
  certificate: {file: tls/certificate.pem}
  key: {file: tls/key.pem}
