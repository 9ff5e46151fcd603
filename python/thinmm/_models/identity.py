"""Giving a tensor other contents while it stays the same object.

Optimizers, tied layers and users hold parameters by identity, so a parameter is never replaced.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from thinmm._models.memory import wait_for

_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def transplant(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Each first tensor takes the class, attributes and memory of the second, which is used up.

    Unlike `torch.utils.swap_tensors`, this keeps gradients and their hooks, and allows weak
    references and graphs that await a backward pass.
    """
    pairs = list(pairs)
    steps: list[tuple[Any, ...]] = []
    for target, source in pairs:
        wait_for(target.device)
        _lend_gradient(target, source)
        steps.append((torch._C._swap_tensor_impl, target, source))
        for name in ("__class__", "__dict__"):
            steps.append((setattr, target, name, getattr(source, name)))
            steps.append((setattr, source, name, getattr(target, name)))
    # No Python code runs between the steps, so neither Ctrl-C nor a thread sees half of them.
    collections.deque(itertools.starmap(operator.call, steps), maxlen=0)
    for target, former in pairs:
        if former.requires_grad and is_held_by_pytorch(former):
            former.grad = former._backward_hooks = None
            passing_on = functools.partial(_pass_gradient_on, target)
            former._post_accumulate_grad_hooks = collections.OrderedDict({0: passing_on})


def is_held_by_pytorch(tensor: Tensor) -> bool:
    """Whether a graph, a view or a C++ object has it, which `transplant` cannot reach."""
    return bool(tensor._use_count() > 1)


def _lend_gradient(target: Tensor, source: Tensor) -> None:
    source.requires_grad_(target.requires_grad)
    for name in _HOOKS:
        if (hooks := getattr(target, name)) is not None:
            setattr(source, name, hooks)
    if (grad := target.grad) is None:
        return
    if (grad.shape, grad.dtype, grad.device) == (source.shape, source.dtype, source.device):
        source.grad = grad
        return
    # Assigning to `.data` leaves a gradient of the old form in place, which `.grad` would refuse.
    kept = grad.data
    try:
        grad.data = torch.empty((), dtype=source.dtype, device=source.device).expand(source.shape)
        source.grad = grad
    finally:
        grad.data = kept


def _pass_gradient_on(target: Tensor, former: Tensor) -> None:
    grad, former.grad = former.grad, None
    if grad is not None and target.requires_grad:
        torch.autograd.backward(target, grad.to(target.device, target.dtype))
