"""Writing a model as PyTorch source, and checking that against MXNet."""
