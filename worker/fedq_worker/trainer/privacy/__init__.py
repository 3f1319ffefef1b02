"""A site's enforcement of its privacy budgets, whatever computes the task."""
