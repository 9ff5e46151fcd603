"""Times every tactic that fits a call, to find the best and to judge the default choice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import thinmm
from thinmm._bench.layers import Layer
from thinmm._bench.race import Race
from thinmm._bench.workload import MODES, Batch, Workload

_HOPELESS = 2  # A tactic this many times slower than the best in one round gets no more rounds.
_REMATCHES = 3
_LEAST_GAIN = 1.01


@dataclass(frozen=True)
class Trial:
    layer: Layer
    m: int
    mode: str
    protocol: str
    plan: thinmm.Plan
    us: dict[str, float]  # By tactic.
    peer_us: dict[str, float]
    failures: dict[str, str]
    beats_default: bool  # Whether the best tactic's gain is more than noise.

    @property
    def best(self) -> str | None:
        return min(self.us, key=self.us.__getitem__, default=None)

    @property
    def default_over_best(self) -> float | None:
        default_us = self.us.get(str(self.plan.tactic))
        return default_us and default_us / min(self.us.values())


def measure_tactics(
    workload: Workload,
    ms: Sequence[int],
    modes: Sequence[str],
    protocols: Sequence[str],
    rounds: int,
) -> Iterator[Trial]:
    largest = Batch(workload, max(ms))
    for m in ms:
        batch = largest.first_rows(m)
        for mode in modes:
            for protocol in protocols:
                yield _trial(workload, batch, mode, protocol, rounds)


def _trial(workload: Workload, batch: Batch, mode: str, protocol: str, rounds: int) -> Trial:
    weight, peers = workload.copies(MODES[mode].format).weights[0], workload.machine.peers
    plan = thinmm.plan_linear(batch.x, weight, workload.bias, **MODES[mode].options)
    entries = {name: partial(batch.peer, name) for name in peers}
    entries |= {tactic: partial(batch.thinmm, mode, tactic=tactic) for tactic in plan.tactics}
    race = Race(workload.machine.timer, entries, protocol)
    us = race.microseconds(rounds=1)
    cutoff = _HOPELESS * min((us[tactic] for tactic in plan.tactics if tactic in us), default=0)
    finalists = [name for name in us if us[name] <= cutoff or name in (plan.tactic, *peers)]
    us |= race.microseconds(rounds, only=finalists)
    peer_us = {name: us.pop(name) for name in peers if name in us}
    best = min(us, key=us.__getitem__, default=None)
    is_gain = best is not None and _wins_again(race, best, str(plan.tactic), rounds)
    m = len(batch.x)
    return Trial(workload.layer, m, mode, protocol, plan, us, peer_us, race.failures, is_gain)


def _wins_again(race: Race, best: str, default: str, rounds: int) -> bool:
    """The least of many times is partly luck, so the best must win new races, and win them clearly:
    its slowest against the default's fastest.
    """
    if best == default or default in race.failures:
        return best != default
    times = [race.microseconds(rounds, only=[best, default]) for _ in range(_REMATCHES)]
    return max(us[best] for us in times) * _LEAST_GAIN < min(us[default] for us in times)
