"""One rank of vLLM's loader and model, on the CPU.

The wheel has no kernels for the CPU, so attention is PyTorch's here.
"""

import os
from unittest import mock

os.environ["VLLM_TARGET_DEVICE"] = "cpu"
# These ask the CUDA driver whether they can serve a layer.
os.environ["VLLM_DISABLED_KERNELS"] = "HummingNvFp4LinearKernel,HummingHadamardNvFp4LinearKernel"

import torch
from safetensors.torch import load_file
from vllm import EngineArgs, ModelRegistry, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

# vLLM would start a subprocess to inspect each. Its Llama is transformers', with layers replaced.
for _name in ("GptOssForCausalLM", "LlamaForCausalLM", "Qwen3MoeForCausalLM"):
    ModelRegistry.register_model(_name, ModelRegistry.models[_name].load_model_cls())


def _attend(layer, *tensors, **_):
    q, k, v = (each.unflatten(-1, (-1, layer.head_size)).transpose(0, 1) for each in tensors)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)


def _as_on_hopper(function):
    """So that vLLM picks the method, and the padding, that it would on a GPU."""
    capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    posing = mock.patch.multiple(
        CpuPlatform, _enum=PlatformEnum.CUDA, get_device_capability=capability
    )
    return posing(function)


class Rank:
    def __init__(self, index, count, folder, store, expert_parallel=False, dummy=False, **options):
        CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
        CpuPlatform.is_sleep_mode_available = lambda _: True
        Attention.forward = _attend
        for name in ("fp4", "fp8", "block_fp8"):
            setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{name}", lambda _: False)
        torch.ops._C.cutlass_group_gemm_supported = lambda _: False
        for kind in (ColumnParallelLinear, RoutedExperts, RowParallelLinear):
            kind.__init__ = _as_on_hopper(kind.__init__)
        self._config = config = EngineArgs(
            model=folder,
            load_format="dummy" if dummy else "auto",
            skip_tokenizer_init=True,
            max_model_len=512,
            enforce_eager=True,
            tensor_parallel_size=count,
            enable_expert_parallel=expert_parallel,
            **{"dtype": "bfloat16"} | options,
        ).create_engine_config()
        config.compilation_config.custom_ops = ["none"]
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(count, index, store, index, "gloo")
            distributed.initialize_model_parallel(count)
            self.model = get_model(vllm_config=config)

    def logits(self, tokens):
        """At the last position."""
        with set_current_vllm_config(self._config), set_forward_context(None, self._config):
            hidden = self.model(torch.tensor(tokens), torch.arange(len(tokens)))
            logits = self.model.compute_logits(hidden[-1:])
        return torch.empty(0) if logits is None else logits[0]  # Only the first rank has them.

    def update(self, folder):
        with set_current_vllm_config(self._config):
            tensors = load_file(f"{folder}/model.safetensors")
            reload_weights(self._config, self.model, iter(tensors.items()), None, True)
