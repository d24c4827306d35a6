"""Automatic mixed precision for Apache MXNet 1.9 and Gluon."""

from mxamp._mxnet.loader import serve_if_parameter_server as _serve_if_parameter_server
from mxamp._version import VERSION as __version__
from mxamp.casting.control import autocast, deinit, init
from mxamp.casting.listing import (
    list_conditional_fp32_ops,
    list_fp32_ops,
    list_loss_output_functions,
    list_lp16_fp32_ops,
    list_lp16_ops,
    list_lp16_use_fp32_params,
    list_widest_type_cast,
)
from mxamp.casting.model import cast_model
from mxamp.errors import AmpError, DivergenceError, ModelFileError

_serve_if_parameter_server()
