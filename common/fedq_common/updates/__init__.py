"""How updates are compressed, packed and summed."""
