"""Converting trained models to low precision, and checking that they still work."""

from mxamp.migration.auditing import audit
from mxamp.migration.block import load_model
from mxamp.migration.functions import (
    convert_bucketing_module,
    convert_hybrid_block,
    convert_model,
    convert_symbol,
)
from mxamp.migration.migrating import migrate

__all__ = [
    "audit",
    "convert_bucketing_module",
    "convert_hybrid_block",
    "convert_model",
    "convert_symbol",
    "load_model",
    "migrate",
]
