"""A transformers model's decode loop: eager, or compiled over a static cache and captured."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from thinmm._capture import garbage_kept
from thinmm._models.weight import PackedTensor


def can_compile(model: Any) -> bool:
    """Whether the model keeps keys and values in every layer, and traces as one graph."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_traceable = getattr(model, "_can_compile_fullgraph", False)
    return bool(is_traceable) and kinds <= {"full_attention", "sliding_attention"}


def parameter_bytes(model: Any) -> int:
    memories = [p._values if isinstance(p, PackedTensor) else p for p in model.parameters()]
    return sum({id(memory): memory.nbytes for memory in memories}.values())


class Decoder:
    """Write `tokens` [batch, 1] and call `step`. Use it under `torch.no_grad()`."""

    def __init__(self, model: Any, batch: int, static_length: int | None = None) -> None:
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=model.device)
        self._model = model
        self._static_length = static_length
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self._cache = self._new_cache()
        self._forward = self._logits
        self._graph: torch.cuda.CUDAGraph | None = None

    def _new_cache(self) -> Any:
        config = self._model.config.get_text_config()
        if self._static_length is None:
            return DynamicCache(config=config)
        # Sliding layers too: their own class counts in Python, which a graph would not replay.
        layers = [StaticLayer(self._static_length) for _ in range(config.num_hidden_layers)]
        return Cache(layers=layers)  # type: ignore[arg-type]

    def _logits(self, tokens: Tensor, **options: Any) -> Tensor:
        options[self._cache_name] = self._cache
        logits: Tensor = self._model(input_ids=tokens, use_cache=True, **options).logits
        return logits[:, -1]

    def prefill(self, prompt: Tensor) -> Tensor:
        """Starts afresh, and returns the logits after the prompt [batch, length]."""
        if self._static_length is None:
            self._cache = self._new_cache()
        else:
            self.rewind(0)
        return self._logits(prompt, **self._last_only)

    def step(self) -> Tensor:
        """Returns the logits after `tokens`. The next step may overwrite them."""
        if self._graph is None:
            return self._forward(self.tokens)
        self._graph.replay()
        return self._captured_logits

    def rewind(self, position: int) -> None:
        """Of a static cache. What lies past the position is masked."""
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(position)

    def compile(self) -> None:
        """Compiles the step and, on a GPU, captures it. The cache is left empty."""
        self.prefill(self.tokens)  # The cache takes its form from the first keys.
        self._forward = torch.compile(self._logits, fullgraph=True, dynamic=False)
        # Every decoder's step is the same code, so each one counts as a recompilation.
        with torch._dynamo.config.patch(recompile_limit=256):
            for _ in range(2):
                self.rewind(0)
                self.step()
            if self.tokens.is_cuda:
                self.rewind(0)
                graph = torch.cuda.CUDAGraph()
                with garbage_kept(), torch.cuda.graph(graph):
                    self._captured_logits = self.step()
                self._graph = graph
        self.rewind(0)
