"""A private RabbitMQ node that needs neither root nor Docker."""
