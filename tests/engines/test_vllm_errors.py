"""The error records' examples that start vLLM, on its own settings, loader and reloading.

Without a GPU vLLM cannot start an engine, so `LLM` is one rank here, on a small checkpoint.
"""

import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import ranks
import thinmm
from error_catalog import read_records
from test_checkpoints import write

FP8_KERNELS_THAT_LOAD_ON_A_GPU = "HummingFP8ScaledMMLinearKernel,MarlinFP8ScaledMMLinearKernel"
RECORDS = [record for record in read_records() if record["example"].get("needs") == "vllm"]
each_record = pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["name"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """What stands for each model that an example names."""
    kinds = {"HuggingFaceTB/SmolLM2-135M-Instruct": "bf16", "Qwen/Qwen3-0.6B-FP8": "fp8-block"}
    made = {name: tmp_path_factory.mktemp(kind) for name, kind in kinds.items()}
    for name, folder in made.items():
        write(folder, "llama", kinds[name])
    return made


def run_example(source, folders):
    import vllm
    from vllm_rank import Rank

    class LLM:
        def __init__(self, name, **options):
            self.folder, store = str(folders[name]), Path(scratch, "store").as_uri()
            self.rank = Rank(0, 1, self.folder, store, **options)

        def collective_rpc(self, method):
            assert method == "reload_weights"
            self.rank.update(self.folder)

    vllm.LLM = LLM
    os.environ["VLLM_DISABLED_KERNELS"] += f",{FP8_KERNELS_THAT_LOAD_ON_A_GPU}"
    with tempfile.TemporaryDirectory() as scratch:
        exec(source, {})


def failure_of(source, folders):
    with ProcessPoolExecutor(1, ranks.CONTEXT) as pool:
        return pool.submit(run_example, source, folders).exception()


@each_record
def test_failing_example_raises_its_code(record, folders):
    failure = failure_of(record["example"]["failing"], folders)
    assert isinstance(failure, thinmm.Error), failure and failure.__cause__
    assert failure.code == f"TMM{record['number']:04}", failure


@each_record
def test_fixed_example_runs(record, folders):
    if failure := failure_of(record["example"]["fixed"], folders):
        raise failure
