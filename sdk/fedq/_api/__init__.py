"""The Python API: a synchronous caller of the service. Start at `connection.py`."""
