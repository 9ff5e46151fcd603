"""One file for each checkpoint format, which maps its tensors onto `pack`'s arguments."""

from thinmm._models.checkpoints.format import Format, Settings, Unsupported
from thinmm._models.checkpoints.formats.auto_round import AutoRound
from thinmm._models.checkpoints.formats.awq import Awq
from thinmm._models.checkpoints.formats.compressed_tensors import CompressedTensors
from thinmm._models.checkpoints.formats.fp8 import Fp8
from thinmm._models.checkpoints.formats.gptq import Gptq
from thinmm._models.checkpoints.formats.mlx import Mlx
from thinmm._models.checkpoints.formats.modelopt import ModelOpt
from thinmm._models.checkpoints.formats.mxfp4 import Mxfp4

_ALL: list[type[Format]] = [AutoRound, Awq, CompressedTensors, Fp8, Gptq, Mlx, ModelOpt, Mxfp4]
FORMATS = {format.name: format for format in _ALL}


def format_of(settings: Settings) -> Format:
    """`settings` is a `quantization_config`. MLX's and ModelOpt's may name no method."""
    method = settings.get("quant_method")
    if method is None and "quant_algo" in settings:
        method = "modelopt"
    elif method is None and ("load_in_4bit" in settings or "load_in_8bit" in settings):
        method = "bitsandbytes"
    elif method is None and "bits" in settings:
        method = "mlx"
    method = str(getattr(method, "value", method)).lower()
    if method not in FORMATS:
        raise Unsupported(f"the quantisation method {method!r}")
    return FORMATS[method](settings)
