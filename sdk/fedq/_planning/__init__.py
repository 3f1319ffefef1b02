"""From a job, a model and what is known of the data to a plan."""
