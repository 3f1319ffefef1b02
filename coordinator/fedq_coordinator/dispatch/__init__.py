"""From one task to one result, over the broker."""
