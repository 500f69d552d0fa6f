"""The example that fine-tunes language models. The expected logits are from transformers 5.27."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import finetune
import jax
import jax.numpy as jnp
import model_folders as folders
import numpy as np
import pytest
from click.testing import CliRunner
from huggingface_hub.errors import LocalEntryNotFoundError
from language_models import HEAD, model_of
from random_models import GPT_2, LARGER_LLAMA, LLAMA, LLAMA_3, random_weights, write_model
from recordings import summary_of

from shoehorn.profiler._commands import main as shoehorn

IS_GPU = jax.default_backend() == "gpu"
TEXT = "A shoehorn eases a heel into a shoe that is a little too tight.\n" * 20
TOKENS = np.arange(48)[None] * 7 % 100
DISTILGPT2 = "distilbert/distilgpt2"
ONE_LAYER = LLAMA | {"num_hidden_layers": 1}


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


UNSCALED = without(LLAMA, "rope_theta", "rope_scaling")
# With the first four logits after TOKENS.
MODELS = {
    "Llama 3": (LLAMA, [-0.9065, -1.1548, 0.1172, 0.823]),
    "Llama 3 with rope_parameters": (
        UNSCALED | {"rope_parameters": LLAMA_3 | {"rope_theta": 500.0}},
        [-0.9065, -1.1548, 0.1172, 0.823],
    ),
    "Llama 2, tied and with biases": (
        without(UNSCALED, "head_dim", "num_key_value_heads")
        | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        [-0.3949, -0.5756, 0.4365, 0.1278],
    ),
    "GPT-2": (GPT_2, [-1.3319, -1.5508, 0.8078, -0.4143]),
    "GPT-2, untied": (
        GPT_2 | {"tie_word_embeddings": False, "n_inner": 48, "activation_function": "gelu"},
        [-0.1544, -0.4731, -0.1346, 0.0729],
    ),
}


def load(source):
    model = model_of(folders.read(str(source), "config.json", folders.read_json))
    return model, folders.read_weights(str(source), model)


def logits_of(model, weights):
    return np.array(jax.jit(lambda own: model.logits(own, model.hidden(own, TOKENS)))(weights))


def assert_close(logits, expected):
    """A GPU computes in bfloat16."""
    tolerance = 0.05 * max(2, np.abs(expected).max()) if IS_GPU else 1e-3
    np.testing.assert_allclose(logits, expected, rtol=0, atol=tolerance)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a model and a text."""
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "llama", ONE_LAYER, random_weights(ONE_LAYER, jnp.bfloat16))
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path


@pytest.fixture
def tune(folder, pool):
    """Runs the example in this process. A later option overrides an earlier one."""

    def run(*arguments, model="llama"):
        usual = "--text text.txt --out run --steps 6 --length 32 --rate 0.01 --sample-tokens 4"
        command = [model, *usual.split(), *arguments]
        return CliRunner().invoke(finetune.main, command, catch_exceptions=False)

    return run


def in_a_process(model, *arguments):
    """The budget is the pool's limit, and this process holds other tests' arrays."""
    command = [finetune.__file__, model, "--text", "text.txt", "--out", "run", *arguments]
    return subprocess.run([sys.executable, *command], capture_output=True, text=True)


def tune_in_a_process(model, *arguments):
    done = in_a_process(model, *arguments)
    assert done.returncode == 0, done.stderr
    return summary_of(Path("run"))


def assert_refused(result, words):
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: ")
    assert words in line


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_those_of_transformers(name, tmp_path):
    config, expected = MODELS[name]
    assert_close(logits_of(*load(write_model(tmp_path / "model", config)))[0, -1, :4], expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_an_old_sharded_checkpoint_in_16_bits_is_read(dtype, tmp_path):
    weights = random_weights(GPT_2, dtype)
    stored = {name.removeprefix("transformer."): array for name, array in weights.items()}
    stored["h.0.attn.bias"] = np.tri(64, dtype=bool)[None, None]
    stored["h.0.attn.masked_bias"] = np.array(-1e4, dtype)
    stored[HEAD] = stored["wte.weight"]
    _, found = load(write_model(tmp_path / "model", GPT_2, stored, shards=3))
    assert found.keys() == weights.keys()
    for name, array in weights.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize("config", [ONE_LAYER, GPT_2 | {"n_layer": 1}], ids=["Llama", "GPT-2"])
def test_merged_adapters_give_the_adapted_logits(config):
    model, weights, rng = model_of(config), random_weights(config), np.random.default_rng(0)
    adapters = model.new_adapters(2, rng)
    adapters = {name: np.float32(rng.normal(0, 0.2, x.shape)) for name, x in adapters.items()}
    adapted = logits_of(model, weights | adapters)
    model.merge_adapters(weights, adapters)
    assert_close(logits_of(model, weights), adapted)


def test_a_model_is_tuned_then_tuned_again_and_replaced(tune, folder):
    given = files_in(folder)
    result = tune("--lora")
    first = summary_of(folder / "run")
    assert len(first["losses"]) == 6
    assert first["losses"][-1] < first["losses"][0] - 0.5
    assert first["sample_before"].startswith("A shoehorn eases a")
    assert f"Before: {first['sample_before']}" in result.stdout
    assert f"After: {first['sample_after']}" in result.stdout
    assert "6/6" in result.stderr
    assert load("run/model")[1][HEAD].dtype == jnp.bfloat16
    assert CliRunner().invoke(shoehorn, ["report", "run"]).exit_code == 0

    shutil.copytree("run/model", "adapted")
    assert tune(model="adapted").exit_code == 0
    second = summary_of(folder / "run")
    assert second["sample_before"] == first["sample_after"]
    assert second["losses"][-1] < second["losses"][0] < first["losses"][0] - 0.5
    before, after = load("adapted")[1], load("run/model")[1]
    assert not any(np.array_equal(before[name], after[name]) for name in before)
    assert json.loads(Path("run/model/config.json").read_text())["dtype"] == "float32"
    assert given.items() <= files_in(folder).items()


def test_a_text_saved_on_windows_is_the_same_text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert finetune.read_text(path) == TEXT


def test_sequences_begin_with_the_start_token_and_reach_the_texts_end(folder):
    tokenizer = folders.read("llama", "tokenizer.json", folders.read_tokenizer)
    batch = finetune.Corpus("abcdefghijk", tokenizer, 10).batch(20, np.random.default_rng(0))
    texts = {tokenizer.decode(row, skip_special_tokens=False) for row in batch.tolist()}
    assert texts == {"<s>abcdefghij", "<s>bcdefghijk"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--text absent.txt", "No such file or directory: 'absent.txt'"),
        ("--budget lots", "The budget 'lots' is not a size"),
        ("--length 300", "The model takes 256 tokens"),
        ("--sample-tokens 300", "fewer --sample-tokens"),
        ("--out text.txt", "text.txt"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(arguments, words, tune, folder):
    given = files_in(folder)
    assert_refused(tune(*arguments.split()), words)
    assert files_in(folder) == given


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("text.txt", b" \r\n", "text.txt is empty"),
        ("text.txt", b"Too short", "The text has 9 tokens, and a sequence takes 33"),
        ("text.txt", TEXT.encode("utf-16"), "is not UTF-8"),
        ("llama/config.json", None, "Found no config.json for llama"),
        ("llama/config.json", b"{", "config.json can't be read"),
        ("llama/config.json", b'{"model_type": "llama"}', "lacks the setting 'vocab_size'"),
        ("llama/tokenizer.json", None, "Found no tokenizer.json"),
        ("llama/model.safetensors", None, "Found no model.safetensors"),
        ("llama/model.safetensors", b"cut short", "model.safetensors can't be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(file, content, words, tune):
    Path(file).unlink()
    if content:
        Path(file).write_bytes(content)
    assert_refused(tune(), words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert"}, "model_type='bert'. This example implements: 'gpt2', 'llama'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type='linear'"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (GPT_2 | {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"tie_word_embeddings": True}, "has a head of its own"),
        ({"num_hidden_layers": 2}, "model.layers.1.input_layernorm.weight is absent"),
        ({"intermediate_size": 64}, "is (48, 32), and should be (64, 32)"),
        ({"vocab_size": 10}, "gives tokens that its model doesn't have"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(changes, words, tune):
    Path("llama/config.json").write_text(json.dumps(ONE_LAYER | changes))
    assert_refused(tune(), words)


def test_a_name_that_is_neither_a_folder_nor_the_hubs_is_refused(tune):
    assert_refused(tune(model="./no/such/folder"), "./no/such/folder is no folder")


def test_only_a_model_that_a_run_saved_is_replaced(tune, folder):
    write_model(folder / "own" / "model", ONE_LAYER)
    for out in "run", "annotated":
        Path(out).mkdir()
        folders.save(Path(out, "model"), ONE_LAYER, random_weights(ONE_LAYER), [])
    Path("annotated/model/notes.txt").write_text("The best so far")
    given = files_in(folder)
    assert_refused(tune("--out", "own"), "holds something that no run saved")
    assert_refused(tune("--out", "annotated"), "holds something that no run saved")
    assert_refused(tune(model="run/model"), "would replace the model itself")
    assert files_in(folder) == given


@pytest.mark.slow
def test_a_budget_that_is_too_small_is_refused_before_the_run(folder, quick_compiler):
    done = in_a_process("llama", "--budget", "20KiB")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: The budget is too small: this step")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_that_diverges_keeps_its_losses_and_saves_no_model(tune, folder):
    result = tune("--rate", "inf")
    assert "nothing is saved. Lower the --rate" in result.stderr
    assert summary_of(folder / "run")["losses"][1:] == [None]
    assert not Path("run/model").exists()


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        folders.hf_hub_download(DISTILGPT2, "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("needs the network")
    return DISTILGPT2


@pytest.mark.slow
def test_distilgpt2s_logits_are_those_of_transformers(distilgpt2):
    assert_close(logits_of(*load(distilgpt2))[0, -1, :4], [-53.6918, -54.1094, -53.308, -53.4854])


ALL_OR_LORA = pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["all", "lora"])


@pytest.mark.slow
@ALL_OR_LORA
def test_distilgpt2_trains_in_400_mib(flags, distilgpt2, folder):
    quickly = "--steps", "2", "--sample-tokens", "2"
    summary = tune_in_a_process(distilgpt2, "--budget", "400MiB", *quickly, *flags)
    assert summary["peak_bytes"] <= 400 << 20 < summary["jit_bytes"]
    assert summary["losses"][1] < summary["losses"][0]


@pytest.mark.slow
@pytest.mark.skipif(not IS_GPU, reason="needs a GPU")
@ALL_OR_LORA
def test_a_llama_larger_than_the_budget_trains_in_16_bits(flags, folder):
    weights = random_weights(LARGER_LLAMA, jnp.bfloat16)
    assert sum(array.nbytes for array in weights.values()) > 200 << 20
    write_model(folder / "larger", LARGER_LLAMA, weights, shards=2)
    summary = tune_in_a_process("larger", "--budget", "200MiB", "--steps", "10", *flags)
    assert summary["peak_bytes"] <= 200 << 20
    assert summary["losses"][-1] < summary["losses"][0] - 0.5


@pytest.mark.slow
@ALL_OR_LORA
@pytest.mark.parametrize("name", ["Llama 3", "GPT-2"])
def test_transformers_loads_what_is_saved(name, flags, tune, folder):
    """It is no dependency, so this runs only where it happens to be installed."""
    transformers, torch = map(pytest.importorskip, ["transformers", "torch"])
    write_model(folder / "given", MODELS[name][0])
    assert tune(*flags, model="given").exit_code == 0
    theirs = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    assert_close(
        logits_of(*load("run/model")), theirs(torch.tensor(TOKENS)).logits.detach().numpy()
    )
    ours = folders.read("given", "tokenizer.json", folders.read_tokenizer)
    assert (
        transformers.AutoTokenizer.from_pretrained("run/model")(TEXT).input_ids
        == ours.encode(TEXT).ids
    )
