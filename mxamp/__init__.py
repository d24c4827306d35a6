"""Automatic mixed precision for Apache MXNet 1.9 and Gluon."""

from mxamp import compat
from mxamp._moved import register_old_modules as _register_old_modules
from mxamp._mxnet.loader import serve_if_parameter_server as _serve_if_parameter_server
from mxamp._version import VERSION as __version__
from mxamp.casting.control import autocast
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
from mxamp.convert.bucketing import convert_bucketing_module
from mxamp.convert.hybrid_blocks import convert_hybrid_block
from mxamp.convert.loading import load_model
from mxamp.convert.symbols import convert_model, convert_symbol
from mxamp.errors import AmpError, DivergenceError, ModelFileError
from mxamp.optim.adagrad import AdaGrad
from mxamp.optim.adamw import AdamW
from mxamp.scaling.scaler import LossScaler
from mxamp.tools.audit import audit
from mxamp.tools.explain import explain
from mxamp.tools.export import export_onnx
from mxamp.tools.export_torch import export_torch
from mxamp.tools.migrate import migrate
from mxamp.tools.monitor import Monitor
from mxamp.training.diagnosing import diagnose
from mxamp.training.estimator import EstimatorHandler
from mxamp.training.loop import clip_grad_norm, run_step, scale_loss, unscale
from mxamp.training.module import init_module
from mxamp.training.states.saving import save_float32
from mxamp.training.step.outcome import StepResult
from mxamp.training.switch import deinit, init
from mxamp.training.wrapping import init_trainer

__all__ = [
    "AdaGrad",
    "AdamW",
    "AmpError",
    "DivergenceError",
    "EstimatorHandler",
    "LossScaler",
    "ModelFileError",
    "Monitor",
    "StepResult",
    "__version__",
    "audit",
    "autocast",
    "cast_model",
    "clip_grad_norm",
    "compat",
    "convert_bucketing_module",
    "convert_hybrid_block",
    "convert_model",
    "convert_symbol",
    "deinit",
    "diagnose",
    "explain",
    "export_onnx",
    "export_torch",
    "init",
    "init_module",
    "init_trainer",
    "list_conditional_fp32_ops",
    "list_fp32_ops",
    "list_loss_output_functions",
    "list_lp16_fp32_ops",
    "list_lp16_ops",
    "list_lp16_use_fp32_params",
    "list_widest_type_cast",
    "load_model",
    "migrate",
    "run_step",
    "save_float32",
    "scale_loss",
    "unscale",
]

_register_old_modules()
_serve_if_parameter_server()
