apiVersion: v2
name: fedq
description: Federated learning for PyTorch over RabbitMQ
version: 0.1.0
appVersion: 0.1.0
