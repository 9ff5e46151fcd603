"""Loading a checkpoint straight into packed form."""

from typing import Any


def load(name_or_folder: Any, weights: str = "lossless", **arguments: Any) -> Any:
    raise NotImplementedError
