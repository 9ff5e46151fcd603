"""Loads a checkpoint in the installed engine, with a fresh process for each rank."""

import importlib
import importlib.metadata
import logging.handlers
import multiprocessing
import os
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import torch

ENGINE = "vllm" if any(importlib.metadata.distributions(name="vllm")) else "sglang"
TOKENS = list(range(3, 320, 16))

# Importing an engine takes half a minute, but on a GPU it starts CUDA, which a fork cannot use.
CONTEXT = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
CONTEXT.set_forkserver_preload([f"{ENGINE}_rank"])


class Outcome(NamedTuple):
    log: str  # thinmm's lines.
    result: object


def logits(rank):
    return rank.logits(TOKENS).float().cpu().numpy()


def _in_rank(index, count, folder, store, options, environment, work):
    os.environ.update(environment)
    torch.set_num_threads(1)
    records = logging.handlers.BufferingHandler(capacity=100)
    logger = logging.getLogger(f"{ENGINE}.thinmm")
    logger.addFilter(records.handle)  # The engines reset the handlers as they start.
    logger.setLevel(logging.INFO)
    kind = importlib.import_module(f"{ENGINE}_rank").Rank
    with torch.no_grad():
        result = work(kind(index, count, str(folder), store, **options))
    return Outcome("\n".join(record.getMessage() for record in records.buffer), result)


def run(folder, work=logits, ranks=1, environment=(), **options):
    """The first rank's log, and what `work` returns there. `options` are for the engine's Rank."""
    environment = {"THINMM_WEIGHTS": "lossless", "THINMM_QUANTIZED": "1", **dict(environment)}
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(ranks, CONTEXT) as pool:
        shared = ranks, folder, Path(scratch, "store").as_uri(), options, environment, work
        futures = [pool.submit(_in_rank, index, *shared) for index in range(ranks)]
        ended, waiting = wait(futures, timeout=600, return_when=FIRST_EXCEPTION)
        if waiting:  # They would wait for the rank that failed.
            for process in pool._processes.values():
                process.kill()
        for future in ended:
            future.result()
        return futures[0].result()
