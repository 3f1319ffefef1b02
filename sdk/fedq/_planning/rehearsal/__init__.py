"""A round on a copy of the model, through the code that workers and the coordinator will run."""
