"""A trained model that compressed-tensors has quantised, through `load` and the command line."""

import json

import pytest
import thinmm
import torch
from checkpoints import python_reference
from package_writers import write_compressed_tensors
from thinmm.cli import run
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def perplexity(logits, ids):
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].float().mT, ids[:, 1:])
    return float(loss.exp())


def test_it_answers_and_has_the_perplexity_that_the_package_gives_it(tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.save_pretrained(tmp_path)
    ids = torch.tensor(tokenizer(python_reference()[:20_000]).input_ids[:1024]).view(2, 512)
    original = AutoModelForCausalLM.from_pretrained(NAME)
    reference = write_compressed_tensors(original, tmp_path, "W4A16_ASYM", ids, group_size=64)
    with torch.no_grad():
        mine = perplexity(thinmm.load(tmp_path, device="cpu")(ids).logits, ids)
    theirs = perplexity(reference["logits"], ids)
    assert mine == pytest.approx(theirs, rel=0.01)

    capsys.readouterr()
    prompt = ["--prompt", "What is the capital of France?", "--max-new-tokens", "12"]
    assert run(["generate", str(tmp_path), *prompt, "--device", "cpu", "--json"]) == 0
    (answer,) = json.loads(capsys.readouterr().out)["runs"].values()
    assert "Paris" in answer["text"]
    print(f"perplexity {mine:.3f}, and {theirs:.3f} in the package: {answer['text']}")
