"""The half of a worker that imports torch and runs the user's code."""
