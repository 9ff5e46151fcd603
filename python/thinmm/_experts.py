"""Routed experts."""

from typing import Any


def route(logits: Any, top_k: int, **options: Any) -> tuple[Any, Any]:
    raise NotImplementedError


def experts(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, **options: Any) -> Any:
    raise NotImplementedError
