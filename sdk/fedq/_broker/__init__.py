"""A local RabbitMQ node that needs neither root nor Docker."""
