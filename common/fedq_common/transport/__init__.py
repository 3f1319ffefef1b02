"""How coordinators and workers reach each other: RabbitMQ, or queues within one process."""
