"""Times layers of routed experts against the memory floor, their dense twin and rivals."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from thinmm._bench.experts_layers import ExpertLayer
from thinmm._bench.experts_workload import COLD_BYTES, ExpertBatch, ExpertWorkload
from thinmm._bench.machine import Machine
from thinmm._bench.race import Race
from thinmm._bench.results import rival_mode
from thinmm._bench.tables import Table
from thinmm._bench.workload import CODINGS, MODES, Contender
from thinmm._errors import error

_TWIN = "twin of "


@dataclass(frozen=True)
class ExpertCase:
    layer: str
    tokens: int
    experts_hit: float
    us: dict[str, float]  # By mode, twin and rival.
    floor_us: dict[str, float]  # By mode.
    failures: dict[str, str]

    def ratios(self, mode: str) -> list[float | None]:
        """A mode's time over its floor and its twin's, and its speed-up over the best rival."""
        us, twin = self.us[mode], self.us.get(_TWIN + mode)
        # A lossless weight stands in for a plain one, so it has the same rivals.
        is_exact = MODES[mode].format in ("plain", "tiled", "lossless")
        against = {mode, "default"} if is_exact else {mode}
        rivals = [time for name, time in self.us.items() if rival_mode(name) in against]
        return [us / self.floor_us[mode], twin and us / twin, min(rivals) / us if rivals else None]


def check_memory(machine: Machine, layers: Sequence[ExpertLayer], modes: Sequence[str]) -> None:
    """Refuses a run at its start if some layer will not fit."""
    formats = {MODES[mode].format for mode in modes}
    formats |= {"plain"} if formats & {"tiled", "lossless"} else set()
    # In units of a plain stack. A format of codes is held twice: packed, and for the reference.
    share = sum(0.7 if name in CODINGS and "8" not in name else 1.2 for name in formats)
    free = machine.timer.free_bytes()
    for layer in layers:
        stacks = (layer.experts + layer.top_k) * layer.expert_bytes
        copies = 2 * len(formats) * min(COLD_BYTES, 200 * stacks)
        needed = share * stacks + copies + 8 * layer.top_k * layer.expert_bytes
        if needed > free:
            raise error(
                "BENCH_MEMORY",
                layer=layer.name,
                needed=f"{needed / 1e9:,.1f}",
                free=f"{free / 1e9:,.1f}",
                device=machine.device,
            )


def measure(
    machine: Machine,
    layer: ExpertLayer,
    token_counts: Sequence[int],
    modes: Sequence[str],
    rivals: Mapping[str, Callable[[Any], Contender | None]],
    *,
    skewed: bool,
    rounds: int,
) -> Iterator[ExpertCase]:
    workload = ExpertWorkload(machine, layer)
    for tokens in token_counts:
        batch = ExpertBatch(workload, tokens, skewed=skewed)
        entries: dict[str, Callable[[], Contender | None]] = {
            name: partial(rival, batch) for name, rival in rivals.items()
        }
        entries |= {mode: partial(batch.thinmm, mode) for mode in modes}
        if tokens == 1:
            twin = ExpertBatch(ExpertWorkload(machine, layer.dense_twin()), 1)
            entries |= {_TWIN + mode: partial(twin.dense, mode) for mode in modes}
        race = Race(machine.timer, entries, machine.timer.protocols[-1])
        times, failures = race.microseconds(rounds), race.failures
        del race  # Its graphs go before the next are captured.
        us_a_byte = 1e6 / machine.timer.read_bandwidth()
        floors = {
            mode: round(
                batch.experts_hit * workload.expert_bytes(MODES[mode].format) * us_a_byte, 3
            )
            for mode in modes
        }
        yield ExpertCase(layer.name, tokens, round(batch.experts_hit, 2), times, floors, failures)


def _timed(cases: Sequence[ExpertCase]) -> list[tuple[ExpertCase, str]]:
    return [(case, mode) for case in cases for mode in case.floor_us if mode in case.us]


def case_table(cases: Sequence[ExpertCase]) -> Table:
    rows = [
        [case.layer, mode, str(case.tokens), f"{case.experts_hit:.1f}", f"{case.us[mode]:.1f}"]
        + [f"{ratio:.2f}" if ratio else "-" for ratio in case.ratios(mode)]
        for case, mode in _timed(cases)
    ]
    header = ["layer", "mode", "tokens", "experts hit", "us", "/ floor", "/ twin", "speed-up"]
    return Table("Each case of routed experts", header, rows, text_columns=2)


def summary_table(cases: Sequence[ExpertCase], *, skewed: bool) -> Table:
    groups: dict[tuple[str, int], list[list[float | None]]] = {}
    for case, mode in _timed(cases):
        groups.setdefault((mode, case.tokens), []).append(case.ratios(mode))

    def cell(ratios: Sequence[float | None], worst: Callable[[list[float]], float]) -> str:
        known = [ratio for ratio in ratios if ratio]
        return f"{statistics.geometric_mean(known):.2f} ({worst(known):.2f})" if known else "-"

    order = list(MODES)
    rows = [
        [mode, str(tokens), *map(cell, zip(*groups[mode, tokens], strict=True), (max, max, min))]
        for mode, tokens in sorted(groups, key=lambda group: (order.index(group[0]), group[1]))
    ]
    layers = len({case.layer for case in cases})
    routing = "skewed" if skewed else "uniform"
    title = f"{layers} layer{'s' * (layers != 1)} of experts, {routing} routing"
    title += ": geometric mean (worst case)"
    header = [
        "mode",
        "tokens",
        "time over the floor",
        "over the dense twin's",
        "speed-up over rivals",
    ]
    shown = 5 if any(row[4] != "-" for row in rows) else 4
    return Table(title, header[:shown], [row[:shown] for row in rows], text_columns=1)
