"""What a site allows, what it stores, and what may leave it."""
