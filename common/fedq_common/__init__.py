"""What the coordinator and the workers share. Internal to fedq."""
