"""`load` against GPTQModel, AutoRound and ModelOpt themselves. Run it with `make writers`."""

import subprocess
from pathlib import Path

import pytest
import thinmm
import torch
from checkpoint_reference import assert_as_package
from stored_formats import small_model
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from write import CASES

HERE = Path(__file__).parent
WRITERS_PYTHON = HERE.parents[1] / "build/writers/bin/python"


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("written"), small_model()
    model.save_pretrained(folder / "original")
    words = {str(token): token for token in range(model.config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="0"))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="0", eos_token="2"
    ).save_pretrained(folder / "original")
    command = [WRITERS_PYTHON, HERE / "write.py", folder / "original", folder]
    subprocess.run(command, cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_packages_own_checkpoint_loads_as_it_does_there(case, written):
    model = thinmm.load(written / case, device="cpu")
    reference = torch.load(written / case / "reference.pt")
    assert_as_package(model, reference, roundings=2 if case.startswith("modelopt") else 1)
