"""A transformers model's decode loop: eager, compiled over a static cache, or by thinmm's step."""

import inspect
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from thinmm._capture import garbage_kept
from thinmm._models.generation import verdicts
from thinmm._models.generation.families import Unfit
from thinmm._models.generation.session import Session

_STEPS_A_TURN = {"cuda": 20, "cpu": 5}


def can_compile(model: Any) -> bool:
    """Whether the model keeps keys and values in every layer, and traces as one graph."""
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    is_traceable = getattr(model, "_can_compile_fullgraph", False)
    return bool(is_traceable) and kinds <= {"full_attention", "sliding_attention"}


def random_model(config: Any, device: str, dtype: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            config, dtype=getattr(torch, dtype), trust_remote_code=False
        ).eval()


def turn_us(step: Callable[[], object], device: str) -> float:
    """The median time of a few steps in a row."""
    step()
    if device == "cpu":
        marks = [time.perf_counter()]
        for _ in range(_STEPS_A_TURN[device]):
            step()
            marks.append(time.perf_counter())
        return 1e6 * statistics.median(end - start for start, end in itertools.pairwise(marks))
    events: list[Any] = [
        torch.cuda.Event(enable_timing=True) for _ in range(_STEPS_A_TURN[device] + 1)
    ]
    events[0].record()
    for event in events[1:]:
        step()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)))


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

    def step_at(self, length: int) -> Callable[[], object]:
        """A step to be timed. It reads all of a static cache, so it starts where there is room."""
        self.rewind(length // 2)
        return self.step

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


def takes_step(model: Any, length: int, to_come: int) -> bool:
    """Whether an accelerated model's `generate` would, after a prompt of this length."""
    try:
        verdicts.earn_step(model)
        verdicts.check_rotation(model, length, length, to_come)
    except Unfit:
        return False
    return True


class StepDecoder(Decoder):
    """The prompt goes to the model, and each further token to the step, as in `generate`."""

    def __init__(self, model: Any, batch: int, most_tokens: int) -> None:
        super().__init__(model, batch)
        self._most_tokens = most_tokens
        self._session: Session | None = None

    def prefill(self, prompt: Tensor) -> Tensor:
        self._session = None
        return super().prefill(prompt)

    def _take_over(self) -> Session:
        positions = torch.full_like(self.tokens[:, 0], self._cache.get_seq_length())
        _, described = verdicts.earn_step(self._model)
        session = Session(described, self._cache, None, positions, self._most_tokens)
        session.copy_in(keeps_cache=False)
        return session

    def step(self) -> Tensor:
        self._session = self._session or self._take_over()
        return self._session.advance(self.tokens[:, 0])

    def step_at(self, length: int) -> Callable[[], object]:
        """A step that stays at this length, over random keys and values."""
        self._cache, self._session = self._new_cache(), None
        config, kind = (
            self._model.config,
            {"dtype": self._model.dtype, "device": self.tokens.device},
        )
        layer = verdicts.earn_step(self._model)[1].layers[0]
        past = torch.randn(2, len(self.tokens), layer.kv_heads, length, layer.head_dim, **kind)
        for index in range(config.num_hidden_layers):
            self._cache.update(*past, index)
        session = self._take_over()
        session.tokens.random_(config.vocab_size)
        return session.step.run
