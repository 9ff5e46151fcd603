"""Running the jobs: each one's tensors are read, packed, put into the model and let go."""

import collections
import contextlib
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from rich import progress
from rich.console import Console
from torch import Tensor, nn

from thinmm._errors import Error
from thinmm._models.checkpoints.assembly import Assembler
from thinmm._models.checkpoints.codes import Codes, join, why_not_joined
from thinmm._models.checkpoints.files import Files
from thinmm._models.checkpoints.schedule import Job
from thinmm._models.checkpoints.sources import Source
from thinmm._models.memory import release_cache
from thinmm._models.weight import packed_parameters, windows

_READERS = 4  # Some copy to the GPU while others open or unmap a file.


def run_jobs(model: Any, jobs: Sequence[Job], files: Files, assembler: Assembler) -> None:
    console = Console(stderr=True)
    columns = progress.TextColumn("Packing"), progress.BarColumn(), progress.DownloadColumn()
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    with bar, contextlib.closing(_tensors_of(jobs, files)) as reader, torch.no_grad():
        task = bar.add_task("", total=sum(job.nbytes for job in jobs))
        for job in jobs:
            make = _quantized if job.sources[0].is_quantized else _unquantized
            for source, parameter in zip(
                job.sources, make(model, job, next(reader), assembler), strict=True
            ):
                _install(model, source.name, parameter)
            bar.advance(task, job.nbytes)


def _tensors_of(jobs: Sequence[Job], files: Files) -> Generator[dict[str, Tensor], None, None]:
    """Copies to a GPU run ahead of the packing, by no more than the largest tensor's size."""
    room = max(header.nbytes for header in files.headers.values())
    ahead: collections.deque[Future[dict[str, Tensor]]] = collections.deque()
    following = 0
    with ThreadPoolExecutor(_READERS) as pool:
        for index, job in enumerate(jobs):
            while following < len(jobs):
                later = jobs[following]
                if following > index and (later.device.type == "cpu" or later.nbytes > room):
                    break
                ahead.append(pool.submit(files.read, list(later.keys()), later.device))
                room, following = room - later.nbytes, following + 1
            yield ahead.popleft().result()
            room += job.nbytes


def _unquantized(
    model: Any, job: Job, tensors: dict[str, Tensor], assembler: Assembler
) -> Sequence[Tensor]:
    values = [assembler.values(source, tensors, job.transposed) for source in job.sources]
    tensors.clear()
    if job.format == "plain":
        # On the CPU, a tensor may still be the file's own pages.
        return [
            nn.Parameter((each.clone() if each.is_cpu else each).contiguous()) for each in values
        ]
    parameters = [nn.Parameter(each) for each in values]
    return packed_parameters(parameters, job.format, transposed=job.transposed)


def _quantized(
    model: Any, job: Job, tensors: dict[str, Tensor], assembler: Assembler
) -> Sequence[Tensor]:
    weights = [assembler.codes(source, tensors, job.transposed) for source in job.sources]
    tensors.clear()

    def packed(sources: list[Source], weight: Codes) -> Sequence[Tensor]:
        like = [model.get_parameter(source.name).requires_grad_(False) for source in sources]
        release_cache(job.device)
        try:
            return windows(weight.pack(), like, transposed=job.transposed)
        except Error as failure:
            if isinstance(failure, MemoryError):
                raise
            raise assembler.unsupported(
                sources[0], f"codes that pack refuses ({failure})"
            ) from failure

    if why_not_joined(weights):
        return [
            packed([source], weight)[0] for source, weight in zip(job.sources, weights, strict=True)
        ]
    weights = [join(weights)]
    return packed(job.sources, weights[0])


def _install(model: Any, name: str, parameter: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    vars(parameter)["_is_hf_initialized"] = True  # Or transformers would fill it with noise.
    setattr(model.get_submodule(owner), attribute, parameter)
