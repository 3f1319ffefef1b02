"""Training and scoring with differential privacy, and a site's watch over its budget."""
