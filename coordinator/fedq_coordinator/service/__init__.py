"""The coordinator as a service for many users. Start at `service.py`."""
