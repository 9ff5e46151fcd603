"""The shape of a layer of routed experts, and the list of real models' that comes with thinmm."""

import csv
from dataclasses import dataclass
from pathlib import Path

from thinmm._bench.layers import layer_name


@dataclass(frozen=True)
class ExpertLayer:
    name: str
    experts: int
    top_k: int
    hidden: int
    width: int  # Of one expert's hidden values.
    bias: bool = False
    activation: str = "silu"
    gate: str | None = "halves"

    @property
    def rows(self) -> int:
        """Of an expert's first matrix."""
        return self.width * (2 if self.gate else 1)

    @property
    def expert_bytes(self) -> int:
        """In 16 bits."""
        return 2 * self.hidden * (self.rows + self.width)

    def dense_twin(self) -> "ExpertLayer":
        """One token's experts, joined into one that is known in advance."""
        width = self.top_k * self.width
        return ExpertLayer(
            self.name, 1, 1, self.hidden, width, self.bias, self.activation, self.gate
        )


def listed_layers() -> list[ExpertLayer]:
    lines = Path(__file__).with_name("experts.csv").read_text().splitlines()
    return [
        ExpertLayer(
            layer_name(row["model"], "", int(row["tp"])),
            int(row["experts"]),
            int(row["top_k"]),
            int(row["hidden"]),
            int(row["width"]),
            row["bias"] == "1",
            row["activation"],
            row["gate"] or None,
        )
        for row in csv.DictReader(lines)
    ]
