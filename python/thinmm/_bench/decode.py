"""Times a model's whole decode step, with and without thinmm.

Compiling takes far longer than timing, so contenders compile side by side in their own processes.
They are then timed in turns, one at a time.
"""

import contextlib
import dataclasses
import fcntl
import math
import multiprocessing
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from thinmm._bench.decode_job import BASELINE, CACHE_TOKENS, Job, format_of
from thinmm._errors import Error, error
from thinmm._formats import FORMATS

_PROCESS_BYTES = 1 << 30  # A CUDA context, or PyTorch itself, and the compiler's scratch.
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}
# Two right results differ by their roundings. The baseline, eager against compiled, shows how much.
_ALLOWED_ROUNDINGS = 4


@dataclasses.dataclass
class Step:
    contender: str
    batch: int
    failure: str | None = None  # Why it was not timed.
    weight_bytes: int | None = None
    compile_seconds: float | None = None
    path: str | None = None  # "step" or "compiled".
    logit_error: float | None = None  # Relative, in the 2-norm, to the eager logits.
    turns_us: list[float] = dataclasses.field(default_factory=list)
    kernels: list[tuple[float, float, str]] = dataclasses.field(default_factory=list)

    @property
    def us(self) -> float | None:
        return statistics.median(self.turns_us) if self.turns_us else None


def _serve(job: Job, connection: Any, compile_threads: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    from thinmm._bench.decode_worker import serve

    serve(job, connection)


def _refusal(contender: str, cause: object) -> Error:
    return error("DECODE_FAILED", contender=contender, cause=str(cause).split("\n")[0].rstrip("."))


class _Worker:
    def __init__(self, job: Job, compile_threads: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.job = job
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, theirs, compile_threads))
        self._process.start()
        theirs.close()

    def answer(self) -> Any:
        try:
            value, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            value, failure = None, f"its process ended with status {self._process.exitcode}"
        if failure:
            raise _refusal(self.job.contender, failure)
        return value

    def tell(self, method: str, batch: int) -> None:
        with contextlib.suppress(ConnectionError):  # `answer` will say why.
            self._connection.send((method, batch))

    def ask(self, method: str, batch: int) -> Any:
        self.tell(method, batch)
        return self.answer()

    def dismiss(self) -> None:
        """An idle worker ends by itself once its pipe is closed."""
        self._connection.close()

    def stop(self, patience: float) -> None:
        self._process.join(patience)
        self._process.terminate()
        self._process.join()


@contextlib.contextmanager
def _started(jobs: Sequence[Job]) -> Iterator[list[_Worker]]:
    workers, patience = [], 0
    try:
        for job in jobs:
            workers.append(_Worker(job, max(1, job.threads // len(jobs))))
        yield workers
        patience = 10
    finally:
        for worker in workers:
            worker.dismiss()
        for worker in workers:
            worker.stop(patience)


def _free_bytes(device: str) -> int:
    import torch

    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _weight_bytes(config: Any) -> int:
    import torch
    from transformers import AutoModelForCausalLM

    from thinmm._bench.decode_loops import can_compile

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    except ValueError as failure:
        raise _refusal(BASELINE, failure) from failure
    if not can_compile(model):
        raise _refusal(BASELINE, f"{type(model).__name__} does not compile over a static cache")
    return 2 * int(model.num_parameters())


def _jobs(template: Job, contenders: Sequence[str], batches: Sequence[int]) -> list[Job]:
    """A process for each contender and batch size if threads and memory allow, or else fewer."""
    config = template.config
    process_bytes = _weight_bytes(config) + _PROCESS_BYTES
    heads = config.num_attention_heads
    kv_width = config.hidden_size // heads * getattr(config, "num_key_value_heads", heads)
    cache_bytes = 4 * kv_width * CACHE_TOKENS * config.num_hidden_layers * sum(batches)
    free = _free_bytes(template.device)
    for groups in ([(batch,) for batch in batches], [tuple(batches)]):
        needed = len(contenders) * (len(groups) * process_bytes + cache_bytes)
        if needed <= free and (
            len(groups) == 1 or len(contenders) * len(groups) <= template.threads
        ):
            return [
                dataclasses.replace(template, contender=contender, batches=group)
                for contender in contenders
                for group in groups
            ]
    cause = f"they need about {needed / 1e9:.0f} GB together, and {free / 1e9:.0f} GB is free"
    raise _refusal(", ".join(contenders), cause)


def _relative_error(logits: Any, reference: Any) -> float:
    return float(np.linalg.norm(logits - reference) / np.linalg.norm(reference))


def _checked_steps(turns: Sequence[tuple[_Worker, int]]) -> Iterator[tuple[Step, _Worker]]:
    """The baseline's workers come first. Any other may fail without ending the run."""
    references, roundings = {}, {}
    for worker, batch in turns:
        name, bits = worker.job.contender, _SIGNIFICANT_BITS[worker.job.dtype]
        try:
            found = worker.answer()
        except Error as failure:
            if name == BASELINE:
                raise
            yield Step(name, batch, str(failure)), worker
            continue
        if name == BASELINE:
            references[batch] = found["eager_logits"]
            roundings[batch] = max(_relative_error(found["logits"], references[batch]), 2.0**-bits)
        # Rounded weights are another model, so their eager logits are the reference.
        is_lossy = format_of(name) in FORMATS and FORMATS[format_of(name)].is_lossy
        reference = found["eager_logits"] if is_lossy else references[batch]
        deviation = _relative_error(found["logits"], reference)
        allowed = min(
            1.0, _ALLOWED_ROUNDINGS * roundings[batch]
        )  # Unrelated logits are 1.41 apart.
        step = Step(
            name, batch, None, found["weight_bytes"], found["compile_seconds"], found["path"]
        )
        step.logit_error = deviation if math.isfinite(deviation) else None
        if not deviation <= allowed:
            step.failure = f"its logits are off by {deviation:.3g}; {allowed:.3g} is allowed"
        yield step, worker


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Runs that were started side by side take turns to be timed."""
    with open(__file__, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def measure(
    template: Job, contenders: Sequence[str], batches: Sequence[int], rounds: int, profile: bool
) -> Iterator[list[Step]]:
    """Yields the steps so far whenever there are more, so that a run that is cut off keeps them."""
    steps: list[Step] = []
    with _started(_jobs(template, [BASELINE, *contenders], batches)) as workers:
        for position in range(len(workers[0].job.batches)):
            turns = [(worker, worker.job.batches[position]) for worker in workers]
            for worker, batch in turns:
                worker.tell("prepare", batch)
            checked = sorted(_checked_steps(turns), key=lambda pair: pair[0].batch)
            steps += [step for step, _ in checked]
            right = [(step, worker) for step, worker in checked if not step.failure]
            with _alone():
                for step, worker in right * rounds:
                    step.turns_us.append(worker.ask("time", step.batch))
            yield steps
            if profile:
                for step, worker in right:
                    step.kernels = worker.ask("profile", step.batch)
                yield steps
