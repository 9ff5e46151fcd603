"""The hook in `generate`.

transformers' own sampling loop runs unchanged, on a stand-in for the model. The stand-in leaves the
prompt to the model, and then answers each call for one more token with the step.
"""

import logging
import types
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from thinmm._errors import Error
from thinmm._models.generation import verdicts
from thinmm._models.generation.families import Unfit
from thinmm._models.generation.session import Session, check_cache_class
from thinmm._models.variants import Variant

_log = logging.getLogger("thinmm.generate")

_CACHE_NAMES = ("cache", "past_key_values")  # The second is that of older releases.
_UNDERSTOOD = {*_CACHE_NAMES, "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_UNDERSTOOD |= {"inputs_embeds", "streamer", "tokenizer"}
_BYPASSED = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def _cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in _CACHE_NAMES if name in arguments), None)


def _check_call(model: Any, settings: Any, arguments: dict[str, Any]) -> None:
    """What can be refused before the prompt has run."""
    for name in ("output_attentions", "output_hidden_states", "is_assistant"):
        if getattr(settings, name, False):
            raise Unfit(f"{name} is set")
    for name, value in arguments.items():
        if name not in _UNDERSTOOD and value is not None and value is not False:
            raise Unfit(f"{name} is set")
    if not arguments.get("use_cache"):
        raise Unfit("use_cache is off")
    check_cache_class(_cache_in(arguments))
    for name in _BYPASSED:
        method = getattr(model._original, name)
        # Phi-3 only adds the new start of its cache, which `check_rotation` knows.
        is_known = method is getattr(GenerationMixin, name) or ".phi3." in method.__module__
        if not is_known or name in vars(model):
            raise Unfit(f"it has a {name} of its own")
    is_autocast = torch.is_autocast_enabled(model.device.type)
    if is_autocast and torch.get_autocast_dtype(model.device.type) != model.dtype:
        raise Unfit("autocast changes its dtype")
    if torch._C._len_torch_dispatch_stack():
        raise Unfit("a dispatch mode is watching")


def _left_padding(mask: Tensor | None, length: int) -> Tensor | None:
    if mask is None:
        return None
    if (
        mask.ndim != 2
        or mask.shape[1] != length + 1
        or (mask[:, :-1].bool() > mask[:, 1:].bool()).any()
    ):
        raise Unfit("its attention mask has padding that is not on the left")
    return (mask == 0).sum(-1)


class _StandIn:
    """The model, for one run of the sampling loop."""

    def __init__(self, model: Any, settings: Any, most_tokens: int | None) -> None:
        self._model, self._settings = model, settings
        self._most_tokens = most_tokens or 2**30
        self._is_decided = self._keeps_cache = False
        self._session: Session | None = None
        self.config = model.config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _start(self, input_ids: Tensor, arguments: dict[str, Any]) -> Session:
        model, cache = self._model, _cache_in(arguments)
        check_cache_class(cache)
        length, device = cache.get_seq_length(), model.device
        positions = arguments.get("position_ids")
        if positions is None or positions.ndim != 2 or positions.is_floating_point():
            raise Unfit("it has no plain position_ids")
        positions = positions[:, -1].to(device, torch.long).expand(len(input_ids)).contiguous()
        starts = _left_padding(arguments.get("attention_mask"), length)
        to_come = self._most_tokens - input_ids.shape[1]
        verdicts.check_rotation(model, length, int(positions.max()), to_come)
        _, described = verdicts.earn_step(model)
        try:
            starts = None if starts is None else starts.to(device)
            return Session(described, cache, starts, positions, length + to_come)
        except Error as refusal:
            raise Unfit(str(refusal)) from refusal

    def prepare_inputs_for_generation(self, input_ids: Tensor, **arguments: Any) -> Any:
        """Deciding here, and not before the prompt, keeps the first token from waiting for it."""
        if not self._is_decided:
            self._is_decided = True
            try:
                self._session = self._start(input_ids, arguments)
            except Unfit as reason:
                _log.info("generate takes the ordinary path: %s", reason)
            else:
                _log.info("generate takes thinmm's step")
                is_callers = getattr(_cache_in(arguments), "_is_user_defined", False)
                self._keeps_cache = is_callers or self._settings.return_dict_in_generate
                self._session.copy_in(self._keeps_cache)
        if self._session is None:
            return self._model.prepare_inputs_for_generation(input_ids, **arguments)
        return {"tokens": input_ids[:, -1]}

    def __call__(self, **inputs: Any) -> Any:
        if self._session is None:
            return self._model(**inputs)
        return types.SimpleNamespace(logits=self._session.advance(inputs["tokens"])[:, None])

    def _update_model_kwargs_for_generation(self, outputs: Any, arguments: Any, **more: Any) -> Any:
        if self._session is not None:  # It has the mask and the positions on the device.
            return arguments
        return self._model._update_model_kwargs_for_generation(outputs, arguments, **more)

    def finish(self) -> None:
        session, self._session = self._session, None
        if session is not None and self._keeps_cache:
            session.write_back()


class Generating(Variant):
    """`generate` looks its loop up on the model's class. Other loops, such as beam search, stay."""

    def _sample(
        self,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        given = input_ids, logits_processor, stopping_criteria, generation_config
        try:
            _check_call(self, generation_config, arguments)
        except Unfit as reason:
            _log.info("generate takes the ordinary path: %s", reason)
            return self._original._sample(self, *given, **arguments)
        stand_in = _StandIn(self, generation_config, stopping_criteria.max_length)
        try:
            return self._original._sample(stand_in, *given, **arguments)
        finally:
            stand_in.finish()
