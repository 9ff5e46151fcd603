"""What `accelerate` returns."""

import collections
import dataclasses


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.1f} MB"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `accelerate` did. Layers go by their names in `model.named_modules()`."""

    __module__ = "thinmm"

    changed: dict[str, str]  # Each layer that now runs on thinmm, and its weight's format.
    fused: list[tuple[str, ...]]  # Layers that run as one multiplication.
    unpacked: dict[str, str]  # Changed layers whose weight had to stay plain, and why.
    skipped: dict[str, str]  # Layers left as they were, and why.
    bytes_before: int  # Of the changed layers' weights.
    bytes_after: int
    left: dict[str, int] = dataclasses.field(default_factory=dict)  # All other bytes, by cause.
    decoding: str | None = None  # The path that `generate` takes, and why.
    notes: tuple[str, ...] = ()

    @property
    def bytes_saved(self) -> int:
        return self.bytes_before - self.bytes_after

    @property
    def model_bytes(self) -> int:
        """Of all parameters, before the call."""
        return self.bytes_before + sum(self.left.values())

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"left": {}} | state)  # A pickle from 0.1.0 lacks it.

    def __repr__(self) -> str:
        lines = self._summary() if self.changed else ["accelerated no layer"]
        if self.left:
            sizes = (f"{cause} ({_megabytes(size)})" for cause, size in self.left.items())
            lines.append(f"left as they were: {', '.join(sizes)}")
        for verb, reasons in (("did not pack", self.unpacked), ("skipped", self.skipped)):
            for reason in dict.fromkeys(reasons.values()):
                first, *others = (name for name in reasons if reasons[name] == reason)
                more = f" and {len(others)} more" if others else ""
                lines.append(f"{verb} {first or 'the model'}{more}: {reason}")
        return "\n".join(filter(None, [*lines, self.decoding, *self.notes]))

    def _summary(self) -> list[str]:
        formats = collections.Counter(self.changed.values())
        counts = ", ".join(f"{count} {format}" for format, count in formats.items())
        whole = self.model_bytes
        change = (
            f"{abs(self.bytes_saved) / whole:.1%} {'more' if self.bytes_saved < 0 else 'saved'}"
        )
        return [
            f"accelerated {len(self.changed)} layers ({counts}); {len(self.fused)} fusions",
            f"their weights were {self.bytes_before / whole:.1%} of the model, which took "
            f"{_megabytes(whole)} and now takes {_megabytes(whole - self.bytes_saved)} "
            f"({change})",
        ]
