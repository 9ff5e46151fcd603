"""mlx-lm's transformer blocks, which take a new token in one call."""

import copy
import functools
import importlib
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import thinmm
from mlx_helpers import mx, on_cpu, wide  # noqa: F401 (pytest finds the fixture here)

nn = pytest.importorskip("mlx.nn")
pytest.importorskip("mlx_lm")
tree_map = importlib.import_module("mlx.utils").tree_map
caches = importlib.import_module("mlx_lm.models.cache")
llama = importlib.import_module("mlx_lm.models.llama")
LoRALinear = importlib.import_module("mlx_lm.tuner.lora").LoRALinear
in_fp32 = importlib.import_module("mlx_generate").in_fp32

LAYERS, PROMPT, NEW = 2, 5, 4
SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 0.05,
    "vocab_size": 100,
    "max_position_embeddings": 512,
    "rope_theta": 50,
    "tie_word_embeddings": False,
}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 16}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}


@pytest.fixture
def steps():
    with mock.patch.object(thinmm._core, "step_run", wraps=thinmm._core.step_run) as counted:
        yield counted


def small_model(family="llama", dtype=mx.bfloat16, **options):
    """Its values are large enough for each norm, bias and rotation to move the logits."""

    def random_like(array):
        values = mx.random.normal(array.shape)
        return (values * array.shape[1] ** -0.5 if array.ndim == 2 else 1 + values / 3).astype(
            dtype
        )

    module = importlib.import_module(f"mlx_lm.models.{family}")
    model = module.Model(module.ModelArgs.from_dict({"model_type": family} | SIZES | options))
    return model.update(tree_map(random_like, model.parameters()))


def tokens(first, count, batch=1):
    return mx.arange(first, first + count) + 20 * mx.arange(batch)[:, None]


def prompted(model, batch=1, cache=None):
    cache = cache or caches.make_prompt_cache(model)
    model(tokens(0, PROMPT, batch), cache)
    return cache


def decoded(model, batch=1, cache=None):
    cache = prompted(model, batch, cache)
    return np.stack([wide(model(tokens(PROMPT + i, 1, batch), cache)) for i in range(NEW)])


def assert_near(found, exact, dtype=mx.bfloat16):
    errors = np.linalg.norm(found - exact, axis=-1) / np.linalg.norm(exact, axis=-1)
    assert errors.max() <= 3 * mx.finfo(dtype).eps


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("llama", {"rope_traditional": True, "rope_scaling": {"type": "linear", "factor": 3}}),
        ("llama", {"rope_scaling": LLAMA3}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 64}),
    ],
    ids=str,
)
def test_steps_give_the_logits_of_mlx_in_fp32(family, options, dtype, batch, steps):
    model = small_model(family, dtype, **options)
    exact = decoded(in_fp32(model), batch)
    assert f"{LAYERS} blocks" in str(thinmm.accelerate(model))
    assert_near(decoded(model, batch), exact, dtype)
    assert steps.call_count == LAYERS * NEW


@pytest.mark.parametrize("weights", ["plain", "int8", "mixed"])
def test_steps_take_every_kind_of_weight(weights, steps):
    model = small_model()
    if weights == "mixed":
        kinds = {"q_proj": {"bits": 4}, "v_proj": {"bits": 6}, "up_proj": {"mode": "mxfp4"}}
        nn.quantize(model, class_predicate=lambda path, _: kinds.get(path.split(".")[-1], False))
    thinmm.accelerate(model, "lossless" if weights == "mixed" else weights)
    assert_near(decoded(model), decoded(in_fp32(model)))
    assert steps.call_count == LAYERS * NEW


def test_a_cache_grows_is_trimmed_and_goes_on_with_a_prompt(monkeypatch, steps):
    monkeypatch.setattr(caches.KVCache, "step", 3)

    def conversation(model):
        cache = prompted(model)
        found = [model(tokens(token, 1), cache) for token in range(30, 35)]
        caches.trim_prompt_cache(cache, 4)
        found += [model(part, cache) for part in (tokens(40, 1), tokens(41, 2), tokens(43, 1))]
        return wide(mx.concatenate(found, axis=1))

    model = small_model()
    exact = conversation(in_fp32(model))
    thinmm.accelerate(model)
    assert_near(conversation(model), exact)
    assert steps.call_count == LAYERS * 7


def test_a_step_writes_to_no_array_of_mlx(steps):
    model = small_model()
    thinmm.accelerate(model)
    cache, x = prompted(model)[0], mx.random.normal((1, 1, 128)).astype(mx.bfloat16)
    held = [copy.copy(array) for array in (x, cache.keys, cache.values)]
    before = [wide(array) for array in held]
    mx.eval(model.layers[0](x, None, cache), cache.state)
    assert steps.call_count == 1 and wide(cache.keys)[:, :, PROMPT].all()
    assert all((wide(array) == old).all() for array, old in zip(held, before, strict=True))


@pytest.mark.parametrize("fuse", [False, True])
def test_another_thread_goes_on_from_a_cache(fuse):
    model = small_model()
    thinmm.accelerate(model, fuse=fuse)
    ours, theirs = prompted(model), prompted(model)

    def logits(token, cache):
        with mx.stream(mx.cpu):
            return wide(model(tokens(token, 1), cache))

    assert (logits(7, ours) == logits(7, theirs)).all()
    with ThreadPoolExecutor(1) as thread:
        assert (thread.submit(logits, 8, theirs).result() == logits(8, ours)).all()


def test_steps_follow_changed_parameters(steps):
    model, other = small_model(), small_model()
    thinmm.accelerate(model)
    decoded(model)
    model.update(other.parameters())
    assert_near(decoded(model), decoded(in_fp32(other)))
    assert steps.call_count == 2 * LAYERS * NEW


def add_adapters(model):
    for block in model.layers:
        block.self_attn.v_proj = LoRALinear.from_base(block.self_attn.v_proj, scale=1)
        block.self_attn.v_proj.lora_b += 1


def subclass_mlps(model):
    class Halved(llama.MLP):
        def __call__(self, x):
            return super().__call__(x) / 2

    for block in model.layers:
        block.mlp.__class__ = Halved


@pytest.mark.parametrize(
    "case",
    [
        {"options": {"rope_scaling": YARN}},
        {"options": {"head_dim": 20}},
        {"options": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}},
        {"cache": functools.partial(caches.RotatingKVCache, 6)},
        {"cache": functools.partial(caches.QuantizedKVCache, 32)},
        {"cache": functools.partial(caches.BatchKVCache, [2])},
        {"change": add_adapters},
        {"change": subclass_mlps},
        {"skip": ["down_proj"]},
        {"skip": ["input_layernorm"]},
        {"skip": ["rope"]},
    ],
    ids=lambda case: repr({key: getattr(v, "func", v) for key, v in case.items()}).split(" at ")[0],
)
def test_what_a_step_cannot_do_is_left_to_the_layers(case, steps):
    model, found = small_model(**case.get("options", {})), []
    case.get("change", id)(model)
    has_window = "sliding_window" in case.get("options", {})
    skip = ["layers.1"] if has_window else case.get("skip", ())
    for fuse in (False, True):
        thinmm.accelerate(model, fuse=fuse, skip=skip)
        cache = [case["cache"]() for _ in range(LAYERS)] if "cache" in case else None
        found.append(decoded(model, cache=cache))
    assert steps.call_count == 0 and (found[0] == found[1]).all()


@pytest.mark.parametrize("cls", [llama.TransformerBlock, llama.Attention, llama.MLP])
def test_a_patched_class_is_still_called(cls, monkeypatch):
    model, seen, original = small_model(), [], cls.__call__
    thinmm.accelerate(model)

    @functools.wraps(original)
    def watched(self, *arguments):
        seen.append(self)
        return original(self, *arguments)

    monkeypatch.setattr(cls, "__call__", watched)
    decoded(model)
    assert len(seen) == LAYERS * (1 + NEW)


def test_a_mask_and_transformations_are_left_to_mlx(steps):
    model = small_model()
    block, x = model.layers[0], mx.random.normal((1, 1, 128)).astype(mx.bfloat16)
    thinmm.accelerate(model, fuse=False)
    first = prompted(model)[0]

    def run(x=x, keys=first.keys, mask=None):
        cache = caches.KVCache()
        cache.state = copy.copy(keys), copy.copy(first.values), PROMPT
        result = block(x, mask, cache)
        assert cache.offset == PROMPT + 1
        return result

    def results():
        found = [
            run(mask=mx.arange(PROMPT + 1) > 2),
            mx.compile(run)(x),
            mx.grad(lambda x: run(x).sum())(x),
            mx.grad(lambda keys: run(keys=keys).sum())(first.keys),
            nn.value_and_grad(block.mlp, lambda: run().sum())()[1]["up_proj"]["weight"],
        ]
        return [wide(each) for each in found]

    expected = results()
    thinmm.accelerate(model)
    for found, wanted in zip(results(), expected, strict=True):
        assert abs(wanted).max() > 0 and (found == wanted).all()
    assert steps.call_count == 0


@pytest.mark.parametrize("is_compiled", [False, True])
def test_blocks_before_a_transformed_layer_take_steps(is_compiled, steps):
    model, found = small_model(), []
    for fuse in (False, True):
        thinmm.accelerate(model, fuse=fuse)
        step = functools.partial(model, tokens(7, 1), prompted(model))
        if is_compiled:
            found.append(wide(mx.compile(lambda step=step: step(), inputs=model.lm_head.state)()))
        else:
            _, gradients = nn.value_and_grad(model.lm_head, lambda step=step: step().sum())()
            found.append(wide(gradients["weight"]))
    assert_near(*found)
    assert steps.call_count == LAYERS


def test_copies_take_steps_and_restore_or_fuse_off_ends_them(steps):
    model = small_model("qwen3")
    shown, cls = repr(model), type(model.layers[0])
    thinmm.accelerate(model)
    assert repr(model) == shown
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert all((decoded(twin) == decoded(model)).all() for twin in twins)
    assert steps.call_count == 4 * LAYERS * NEW
    thinmm.restore(twins[0])
    assert "blocks" not in str(thinmm.accelerate(twins[1], fuse=False))
    assert {type(block) for twin in twins for block in twin.layers} == {cls}
