"""Who may use the broker, and for what."""
