"""Copying runs to MLflow. Only a child process imports it, so no tracker can hold a run up."""
