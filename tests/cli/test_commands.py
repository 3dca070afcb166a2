"""What the commands print and refuse."""

import collections
import shutil

import models
import numpy as np
import pytest
from conftest import ROOT
from files import DATA, Stored, read_json, read_tensors, write_documents, write_lines, write_tensors

LLAMA = DATA / "models/llama"


def test_the_reference_page_is_current(braid):
    assert braid("flags").stdout == (ROOT / "docs/flags.md").read_text(), "run: braid flags > docs/flags.md"


def test_plan_lists_the_tensors_that_a_checkpoint_holds(braid, tmp_path):
    model = models.flags("G-|*-", "--bf16")
    plan = braid.plan(*model)
    saved = read_tensors(models.fresh_weights(braid, tmp_path, model))
    assert {t["name"]: tuple(t["shape"]) for t in plan["tensors"]} == {name: t.shape for name, t in saved.items()}
    assert plan["parameters"] == sum(t.values().size for t in saved.values())
    assert {t["name"].split(".")[-1] for t in plan["tensors"] if t["dtype"] == "float32"} == {"A_log", "dt_bias"}
    assert "does not fit" in braid("plan", *model, "--hidden-size", 1048576, "--ffn-hidden-size", 1048576).stdout


def test_a_checkpoint_interleaves_attention_by_kv_group(braid, tmp_path):
    models.train(braid, tmp_path, "--model", LLAMA, "--mock-data", "--train-iters", 1, "--lr", 0)
    source = {name: t.values() for name, t in read_tensors(LLAMA).items()}
    groups = [source[f"model.layers.1.self_attn.{x}_proj.weight"].reshape(2, -1, 64) for x in "qkv"]
    fused = read_tensors(tmp_path / "iter_0000001")["decoder.layers.2.self_attention.linear_qkv.weight"]
    assert (fused.values() == np.concatenate(groups, axis=1).reshape(-1, 64)).all()


def test_one_safetensors_file_beside_its_flags_is_a_model(braid, tmp_path):
    model = models.flags("G-*-")
    checkpoint = models.fresh_weights(braid, tmp_path / "run", model, "--seed", 9)
    alone = shutil.copy(checkpoint / "model.safetensors", tmp_path)
    ids = models.documents([30])
    from_file = models.score(braid, tmp_path, (*model, "--model", alone), ids)
    assert from_file == models.score(braid, tmp_path, ("--model", checkpoint), ids)
    assert from_file != models.score(braid, tmp_path, model, ids)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "no model is given"),
        (models.flags("G?"), "'?', which is no layer"),
        (models.flags("|"), "no decoder layer"),
        (models.flags("G-/*-/G-"), "blocks that differ"),
        (models.flags("G-/*|-"), "inside an MTP block"),
        (models.flags("G-", "--mtp-num-layers", 1), "after a /"),
        (models.flags("G-", "--linear-num-value-heads", 3), "does not divide"),
        (models.flags("*-", "--rotary-percent", 0.2), "turn in pairs"),
        (models.flags("*-", "--swiglu", "--squared-relu"), "exclude each other"),
        (models.flags("*-", "--hybrid-override-pattern", "G-"), "two names for one option"),
        (("--model", LLAMA, "--squared-relu"), "--squared-relu is true"),
        (models.flags("*-", "--micro-batch-size", 3, "--global-batch-size", 4), "does not divide"),
        (models.flags("G-", "--recompute-activations", "--recompute-modules", "gdn", "gdn_norm_out"), "only one"),
        (("--model", LLAMA, "--hidden-size", 32), "--hidden-size is 32"),
        (("--model", LLAMA, "--qk-layernorm"), "--qk-layernorm is true"),
        (("--model", LLAMA, "--hybrid-layer-pattern", "G-"), "--hybrid-layer-pattern"),
        (("--model", LLAMA, "--vocab-size", 1000), "--vocab-size is 1000"),
    ],
)
def test_wrong_flags_are_refused_by_name(braid, flags, words):
    assert words in braid.refused("plan", *flags)


def test_flags_that_agree_or_do_not_apply_are_harmless(braid):
    extra = ("--hidden-size", 64, "--swiglu", "--linear-num-key-heads", 3, "--preset", "modern", "--num-layers", 4)
    plans = [braid.plan("--model", LLAMA, *flags) for flags in ((), extra)]
    assert plans[0]["options"] == plans[1]["options"]


def damage_config(**changes):
    def damage(folder):
        write_lines(folder / "config.json", [read_json(folder / "config.json") | changes])

    return damage


def damage_tensors(change):
    return lambda folder: write_tensors(folder / "model.safetensors", change(read_tensors(folder)))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (damage_config(model_type="bert"), 'model_type "bert"'),
        (damage_config(hidden_act="relu"), "hidden_act is relu"),
        (damage_config(rope_parameters={"rope_type": "longrope"}), "longrope"),
        (damage_config(intermediate_size=50), "has the shape [48, 64]"),
        (damage_config(num_hidden_layers=3), "model.layers.3."),
        (damage_config(hidden_size="wide"), "hidden_size"),
        (damage_tensors(lambda t: {k: v for k, v in t.items() if k != "lm_head.weight"}), "no tensor lm_head.weight"),
        (damage_tensors(lambda t: t | {"model.layers.0.self_attn.q_proj.bias": Stored.of(np.ones(64))}), "no place"),
        (lambda f: (f / "model.safetensors").write_bytes((LLAMA / "model.safetensors").read_bytes()[:-9]), "cut short"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "no model.safetensors"),
    ],
)
def test_a_wrong_file_never_becomes_a_wrong_model(braid, tmp_path, damage, words):
    folder = shutil.copytree(LLAMA, tmp_path / "model", ignore=shutil.ignore_patterns("grads*"))
    damage(folder)
    assert words in braid.refused("generate", "--model", folder, "--prompt", "a")


def test_convert_never_writes_over_files(braid, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not empty" in braid.refused("convert", "--model", LLAMA, "--output", tmp_path, "--to", "hf")


def test_score_keeps_the_order_of_documents_of_any_length(braid, tmp_path):
    lengths = [5, 1, 700, 2, 0, 300]
    logprobs, summary = models.score(braid, tmp_path, ("--model", LLAMA), models.documents(lengths))
    assert [len(values) for values in logprobs] == [max(length - 1, 0) for length in lengths]
    assert summary["perplexity"] == pytest.approx(np.exp(-np.concatenate(logprobs).mean()))


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(1, 0, 1), (0.5, 0, 1), (1, 3, 1), (0.7, 20, 0.6)])
def test_samples_follow_the_models_distribution(braid, tmp_path, temperature, top_k, top_p):
    prompt, draws = [5, 9, 2], 3000
    every_token, _ = models.score(braid, tmp_path, ("--model", LLAMA, "--fp32"), [prompt + [t] for t in range(256)])
    weights = np.exp(np.array([values[-1] for values in every_token]) / temperature)
    order = np.argsort(-weights)[: top_k or None]
    order = order[: np.searchsorted(np.cumsum(weights[order]), top_p * weights[order].sum()) + 1]
    expected = weights[order] / weights[order].sum()

    flags = ("--temperature", temperature, "--top-k", top_k, "--top-p", top_p)
    flags += ("--max-new-tokens", 1, "--json", "--fp32")
    prompts = write_documents(tmp_path / "prompts.jsonl", [prompt] * draws)
    answers = braid.json_lines("generate", "--model", LLAMA, "--data-path", prompts, *flags, "--max-batch-size", 500)
    counts = collections.Counter(answer["output_ids"][0] for answer in answers)
    assert set(counts) <= set(order.tolist())
    found = np.array([counts[token] for token in order]) / draws
    assert (np.abs(found - expected) <= 4.5 * np.sqrt(expected / draws) + 1 / draws).all()
    assert answers[0]["logprobs"] == pytest.approx([every_token[answers[0]["output_ids"][0]][-1]], abs=1e-4)


def test_generation_streams_the_text_of_its_json_and_stops_at_an_end_token(braid):
    flags = ("generate", "--model", LLAMA, "--prompt", "Once", "--max-new-tokens", 5000, "--temperature", 3)
    [answer] = braid.json_lines(*flags, "--json")
    *text, end = answer["output_ids"]
    assert end in (0, 1) and not {0, 1} & set(text)
    assert answer["text"] == bytes(text).decode(errors="replace")
    assert braid(*flags).stdout == answer["text"].replace("\r\n", "\n").replace("\r", "\n") + "\n"


def test_flags_that_pick_an_implementation_are_listed_and_ignored(braid):
    result = braid("plan", "--model", LLAMA, "--json", "--spec", "a", "b", "--moe-grouped-gemm")
    assert "--moe-grouped-gemm, --spec" in result.stderr
    assert result.stdout == braid("plan", "--model", LLAMA, "--json").stdout


def test_learned_positions_bound_generation(braid):
    model = ("--num-layers", 1, "--hidden-size", 16, "--num-attention-heads", 2, "--max-position-embeddings", 20)
    flags = ("generate", *model, "--prompt", "abc", "--ignore-eos", "--json")
    assert len(braid.json_lines(*flags)[0]["output_ids"]) == 18
    assert "20 learned positions" in braid.refused(*flags, "--max-new-tokens", 19)
