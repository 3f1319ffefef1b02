"""Serving a worker's metrics. Imported only when they are asked for."""
