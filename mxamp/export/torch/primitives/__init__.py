"""Each step of a decomposition in PyTorch, a family a file. Importing this fills the table."""

from mxamp.export.torch.primitives import arithmetic, layers, shapes  # noqa: F401
