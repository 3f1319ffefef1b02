"""Training, scoring and predicting with PyTorch."""
