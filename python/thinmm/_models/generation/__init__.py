"""Makes a transformers model's own `generate` decode with thinmm.decoder's step.

families      the table of decoder layers that the step can compute
description   a model's modules as a thinmm.decoder.Decoder
check         running the model's own layers against the step
verdicts      which family a model passed as, for as long as nothing about it changes
session       the step and the cache of one call
loop          the hook in transformers' sampling loop
"""

import sys
from typing import Any

from thinmm._models.generation.families import Unfit, candidates
from thinmm._models.variants import become, original_class, revert


def _can_generate(model: Any) -> bool:
    utilities = sys.modules.get("transformers.generation.utils")
    return utilities is not None and isinstance(model, utilities.GenerationMixin)


def install(model: Any, wanted: bool) -> str | None:
    """Returns the report's line on `generate`, or None for a model that has none."""
    if not _can_generate(model):
        return None
    from thinmm._models.generation import loop, verdicts

    try:
        if not wanted:
            if isinstance(model, loop.Generating):
                revert(model)
            raise Unfit("fuse is off")
        candidates(model)
        become(model, loop.Generating)
        # transformers finds a model's source file and its recorded outputs by this name.
        type(model).__module__ = original_class(model).__module__
        family, _ = verdicts.earn_step(model, remember_refusal=False)
    except Unfit as reason:
        return f"generate takes the ordinary path: {reason}"
    return f"generate takes thinmm's step: its layers compute what {family.name}'s do"


def why_no_fast_decode(model: Any) -> str | None:
    """From the model's structure alone, so it may be on the meta device."""
    try:
        candidates(model)
    except Unfit as reason:
        return str(reason)
    return None
