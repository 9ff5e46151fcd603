"""A run's measurements, and their JSON file: one line a case."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thinmm._bench import files
from thinmm._bench.layers import Layer
from thinmm._errors import Error, error

PEERS = ("cuBLAS", "F.linear", "oneDNN")
_FORMAT = "thinmm-bench-1"
_MAX_FILE_BYTES = 100_000_000


def rival_mode(name: str) -> str | None:
    """For another library's kernel, such as "int4:Marlin", the mode that it competes with."""
    mode, colon, _ = name.partition(":")
    return mode if colon else None


@dataclass(frozen=True)
class Case:
    layer: Layer
    m: int
    protocol: str
    read_gb_per_s: float  # The floor's.
    us: dict[str, float]  # By peer, mode and rival.
    packed_bytes: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def modes(self) -> list[str]:
        return [name for name in self.us if name not in PEERS and not rival_mode(name)]

    @property
    def peer_us(self) -> float | None:
        """The faster peer's time."""
        return min((self.us[name] for name in PEERS if name in self.us), default=None)

    def rival_us(self, mode: str) -> float | None:
        """The time of the mode's fastest rival."""
        return min((t for name, t in self.us.items() if rival_mode(name) == mode), default=None)

    def bytes_moved(self, mode: str) -> int:
        layer = self.layer
        others = 2 * (self.m * (layer.n + layer.k) + layer.bias * layer.n)
        return self.packed_bytes.get(mode, layer.weight_bytes) + others

    def gb_per_s(self, mode: str) -> float:
        return self.bytes_moved(mode) / self.us[mode] / 1e3

    def floor_share(self, mode: str) -> float:
        return self.gb_per_s(mode) / self.read_gb_per_s


@dataclass
class Results:
    run: dict[str, Any]  # See provenance.describe.
    dtype: str
    cases: list[Case] = field(default_factory=list)
    complete: bool = False

    @property
    def peer(self) -> str | None:
        names = [name for name in PEERS if any(name in case.us for case in self.cases)]
        return f"the faster of {' and '.join(names)}" if len(names) > 1 else next(iter(names), None)

    @property
    def failures(self) -> list[str]:
        return [
            f"{case.layer.name}, M = {case.m}, {case.protocol}, {name}: {reason}"
            for case in self.cases
            for name, reason in case.failures.items()
        ]

    def to_json(self, summary: list[dict[str, Any]], **more: object) -> str:
        return json_lines(
            {
                "format": _FORMAT,
                "run": self.run,
                "dtype": self.dtype,
                "complete": self.complete,
                **more,
                "summary": summary,
                "cases": [_row(case) for case in self.cases],
            }
        )


def json_lines(document: Mapping[str, object]) -> str:
    """JSON with a line for each key and for each item of a list: small, and easy to compare."""

    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    def spread(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(map(compact, value)) + "\n]"
        return compact(value)

    return "{\n" + ",\n".join(f"{compact(k)}:{spread(v)}" for k, v in document.items()) + "\n}\n"


def _row(case: Case) -> dict[str, object]:
    row = dict(vars(case))
    return dict(vars(row.pop("layer"))) | {key: value for key, value in row.items() if value != {}}


def load_results(path: Path) -> Results:
    data = files.read_bytes(path, _MAX_FILE_BYTES)

    def positive(value: Any) -> Any:
        if not isinstance(value, int | float) or not 1e-9 < value < 1e18:
            raise error("RESULTS_FILE", path=path, cause=f"{value!r:.40} is not a size or a time")
        return value

    def case(row: dict[str, Any]) -> Case:
        return Case(
            Layer(str(row["name"]), positive(row["n"]), positive(row["k"]), bool(row["bias"])),
            positive(row["m"]),
            str(row["protocol"]),
            positive(row["read_gb_per_s"]),
            {name: positive(time) for name, time in row["us"].items()},
            {name: positive(size) for name, size in row.get("packed_bytes", {}).items()},
            {name: str(reason) for name, reason in row.get("failures", {}).items()},
        )

    try:
        document = json.loads(data)
        if document["format"] == _FORMAT:
            return Results(
                document["run"] | {"hardware": str(document["run"]["hardware"])},
                str(document["dtype"]),
                [case(row) for row in document["cases"]],
                bool(document["complete"]),
            )
        cause = f"its format is {document['format']!r:.40}"
    except KeyError as failure:
        cause = f"{failure} is missing"
    except Error:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as failure:
        cause = str(failure)
    raise error("RESULTS_FILE", path=path, cause=cause)
