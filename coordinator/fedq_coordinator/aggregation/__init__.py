"""From uploaded updates to new weights."""
