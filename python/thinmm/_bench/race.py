"""Checks contenders, then times those that are right."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

from thinmm._bench.results import Case, rival_mode
from thinmm._bench.rivals import Rivals
from thinmm._bench.timer import Job, Timer
from thinmm._bench.workload import Batch, Contender, Workload
from thinmm._errors import Error


class Race:
    """A contender that fails is noted and left out, so that it does not cost the rest of a run."""

    def __init__(
        self, timer: Timer, entries: Mapping[str, Callable[[], Contender | None]], protocol: str
    ):
        self._timer = timer
        # A wrong contender's job stays too: dropping a graph may free cuBLAS's workspace.
        self._jobs: dict[str, Job] = {}
        self.failures: dict[str, str] = {}
        for name, entry in entries.items():
            try:
                if contender := entry():
                    self._enter(name, contender, protocol)
            except Error as failure:
                self.failures[name] = f"{failure.code}: {failure}"

    def _enter(self, name: str, contender: Contender, protocol: str) -> None:
        job = self._jobs[name] = self._timer.prepare(contender.call, contender.copies, protocol)
        result = job.result()
        if wrong := contender.reference.wrong_values(result, rounds_once=contender.rounds_once):
            self.failures[name] = f"{wrong} values differ from the float64 reference"
        result[...] = float("nan")  # The next contender may be given the same memory.

    def microseconds(self, rounds: int, only: Iterable[str] | None = None) -> dict[str, float]:
        names = [
            name for name in (self._jobs if only is None else only) if name not in self.failures
        ]
        times = self._timer.microseconds([self._jobs[name] for name in names], rounds)
        return {name: round(time, 3) for name, time in zip(names, times, strict=True)}


def measure_modes(
    workload: Workload,
    ms: Sequence[int],
    modes: Sequence[str],
    protocols: Sequence[str],
    rounds: int,
    rivals: Rivals | None = None,
) -> Iterator[Case]:
    machine, largest = workload.machine, Batch(workload, max(ms))
    for m in ms:
        batch = largest.first_rows(m)
        entries: dict[str, Callable[[], Contender | None]] = {
            name: partial(batch.peer, name) for name in machine.peers
        }
        entries |= {mode: partial(batch.thinmm, mode) for mode in modes}
        entries |= {
            name: partial(rival, batch)
            for name, rival in (rivals or {}).items()
            if rival_mode(name) in modes
        }
        for protocol in protocols:
            race = Race(machine.timer, entries, protocol)
            times, failures = race.microseconds(rounds), race.failures
            del race  # Its graphs go before the next are captured.
            read_rate = round(machine.timer.read_bandwidth() / 1e9, 2)
            yield Case(
                workload.layer, m, protocol, read_rate, times, workload.packed_bytes(), failures
            )
