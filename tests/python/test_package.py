"""The Python package, against the golden models and the command line."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import braid as package
import numpy as np
import pytest
from braid import Document, InputError
from conftest import ROOT, launcher
from files import DATA, assert_gradients_match, read_json, read_tensors, read_values, write_documents, write_lines
from models import documents, train

MODEL = DATA / "models" / "qwen3_next"
DOCUMENTS = documents([40, 7, 19])
TEMPLATE = ROOT / "examples" / "chat_template.jinja"


def load(**options):
    return package.load(MODEL, **({"device": "cpu", "threads": 1} | options))


def logprobs(model, items=DOCUMENTS, **options):
    return np.concatenate([scores.logprobs for scores in model.score(items, **options)])


@pytest.fixture(scope="module")
def model():
    with load(chat_template=TEMPLATE) as loaded:
        yield loaded


def test_scores_are_the_golden_ones(model):
    batch, expected = read_json(MODEL / "batch.json"), read_json(MODEL / "expected.json")
    found = model.score(batch["documents"], max_tokens_per_gpu=64)
    for scores, golden in zip(found, expected["documents"], strict=True):
        assert scores.logprobs[0] == 0 and scores.logprobs[1:] == pytest.approx(golden["logprobs"], abs=2e-4)


def test_text_and_chats_become_ids(model):
    assert model.decode(model.encode("naïve\0 text")) == "naïve\0 text"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    assert model.decode(model.chat_prompt(messages[:1])) == "User:\nHi\nAssistant:\n"
    assert '{"name": "add"}' in model.decode(model.chat_prompt(messages[:1], tools=[{"name": "add"}]))
    whole = model.chat_document(messages)
    assert whole.ids[whole.loss_mask].tolist() == [*b"Yo", 0]


@pytest.mark.parametrize("options", [{}, {"rollout_temperature": 0.7}])
def test_two_turns_reach_the_loss_as_they_were_sampled(device, options):
    model = load(trainable=True, device=device, fp32=True, return_routed_experts=True, ignore_eos=True, **options)
    first = model.sample(["ab", DOCUMENTS[1]], n=2, max_new_tokens=5, top_p=0.8)
    second = model.sample([turn.document().extended([1, 2, 3]) for turn in first], max_new_tokens=4)
    episodes = [turn.document(advantage=1) for turn in second]
    assert episodes[0].ids.tolist() == [*b"ab", *first[0].ids, 1, 2, 3, *second[0].ids]
    assert episodes[0].loss_mask.tolist() == [0] * 2 + [1] * 5 + [0] * 3 + [1] * 4
    metrics = model.forward_backward(episodes, "grpo", use_tis=True)
    assert metrics["tokens"] == 4 * 9 and 0 <= metrics["logprob_gap_max"] < 1e-4
    assert metrics["loss"] == pytest.approx(-1, abs=1e-4)


def test_a_seed_repeats_a_sample_and_a_stop_string_ends_it(model):
    def sample(**options):
        return model.sample(["ab"], max_new_tokens=30, ignore_eos=True, **options)[0]

    whole = sample(seed=3)
    assert whole.finish == "length" and np.array_equal(sample(seed=3).ids, whole.ids)
    assert not np.array_equal(sample().ids, sample().ids)
    stop = next(character for character in whole.text[3:] if character.isascii() and character.isalnum())
    stopped = sample(seed=3, stop=[stop])
    assert (stopped.finish, stopped.text) == ("stop", whole.text[: whole.text.index(stop)])
    assert sample(seed=3, stop=["--a", stop, "--temperature=0"]).text == stopped.text  # texts, and no flags
    assert sample(seed=3, stop_token_ids=whole.ids[1:3]).ids.tolist() == whole.ids[:2].tolist()


def test_routes_are_replayed(model):
    (free,) = model.score(DOCUMENTS[:1], return_routed_experts=True)
    other = (free.routed_experts + 1) % read_json(MODEL / "config.json")["num_experts"]
    same, forced = model.score(
        [Document(DOCUMENTS[0], routed_experts=routes) for routes in (free.routed_experts, other)],
        return_routed_experts=True,
    )
    assert same.logprobs == pytest.approx(free.logprobs, abs=1e-5)
    assert np.array_equal(forced.routed_experts, other) and np.abs(forced.logprobs - free.logprobs).max() > 0.01


def test_an_own_loop_takes_the_command_lines_step(braid, tmp_path):
    """By the named loss, and by the same loss's gradient in two parts."""
    data = write_documents(tmp_path / "data.jsonl", DOCUMENTS)
    run = ("--data-path", data, "--sft", "--seq-length", 128, "--global-batch-size", 1)
    run += ("--lr", 1e-3, "--adam-eps", 1e-4)
    run += ("--split", "100,0,0", "--moe-aux-loss-coeff", 0, "--device", "cpu")
    (expected,) = train(braid, tmp_path / "run", "--model", MODEL, *run)
    named, own = (load(trainable=True, lr=1e-3, adam_eps=1e-4) for _ in range(2))
    metrics = named.forward_backward(DOCUMENTS)
    assert metrics["loss"] == pytest.approx(expected["lm_loss"], abs=1e-5)
    own.forward_backward(DOCUMENTS[:1], d_logprobs=[-1 / metrics["tokens"]])
    own.forward_backward(
        DOCUMENTS[1:], d_logprobs=[-np.ones(len(d)) for d in DOCUMENTS[1:]], weight=1 / metrics["tokens"]
    )
    for name, model in (("named", named), ("own", own)):
        assert model.step() == pytest.approx(expected["grad_norm"], rel=1e-4)
        model.save(tmp_path / name)
        found = read_values(tmp_path / name / "model.safetensors")
        for key, values in read_values(tmp_path / "run" / "hf" / "model.safetensors").items():
            assert np.abs(found[key] - values).max() < 1e-5, key


def test_adapters_train_switch_off_and_save(tmp_path, device):
    model, reference = load(trainable=True, lora_rank=4, device=device, fp32=True), logprobs(load())
    for _ in range(3):
        model.forward_backward(DOCUMENTS)
        model.step(3e-3)
    trained = logprobs(model)
    assert trained.mean() > reference.mean() + 0.1
    assert logprobs(model, adapters=False) == pytest.approx(reference, abs=2e-4)
    model.save_adapter(tmp_path / "adapter")
    model.save(tmp_path / "merged")
    assert read_tensors(tmp_path / "merged").keys() == read_tensors(MODEL).keys()
    for name in ("adapter", "merged"):
        assert logprobs(package.load(tmp_path / name, device="cpu")) == pytest.approx(trained, abs=3e-4)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda m: load(lora_rnk=2), "Did you mean lora_rank?"),
        (lambda m: package.load(ROOT / "no" / "such" / "folder"), "folder"),
        (lambda m: load(pipeline_model_parallel_size=2), "for whole runs"),
        (lambda m: m.score("one text"), "pass a list"),
        (lambda m: m.score([[1, 2], [1, 256]]), "document 1: token 1 has the id 256"),
        (lambda m: m.score([[1.5]]), "must be integers"),
        (lambda m: m.score([[1, 2**32 + 1]]), "beyond 32 bits"),
        (lambda m: m.score([[]]), "document 0"),
        (lambda m: m.score([Document([1, 2], loss_mask=[1])]), "an entry for each of the 2 ids"),
        (lambda m: m.score([Document([1, 2], routed_experts=[[[0]]])]), "routed_experts has the shape"),
        (lambda m: m.score([Document([1, 2], routed_experts=np.zeros((1, *m._route_shape), int))]), "different"),
        (lambda m: m.score(DOCUMENTS, adapters=False), "no adapters"),
        (lambda m: m.sample([""]), "prompt 0: the prompt is empty"),
        (lambda m: m.sample(["a"], n=0), "1 or more"),
        (lambda m: m.sample(["a"], top_p=2), "top_p"),
        (lambda m: m.sample(["a"], hidden_size=8), "does not take hidden_size"),
        (lambda m: m.forward_backward(DOCUMENTS, "ppo"), "no loss 'ppo'"),
        (lambda m: m.forward_backward(DOCUMENTS, "grpo"), "no advantages"),
        (lambda m: m.forward_backward([Document([1, 2], advantages=1)], "gspo", use_kl_loss=True), "no reference"),
        (lambda m: m.forward_backward(DOCUMENTS, d_logprobs=[1]), "there are 3 documents"),
        (lambda m: load().forward_backward(DOCUMENTS), "trainable"),
        (lambda m: m.step(), "learning rate"),
        (lambda m: m.step(float("nan")), "learning rate"),
        (lambda m: m.save(MODEL), "qwen3_next"),
        (lambda m: (m.close(), m.encode("a")), "closed"),
    ],
)
def test_errors_are_exceptions(call, words):
    with pytest.raises(InputError) as caught:
        call(load(trainable=True))
    assert words in str(caught.value)


def interrupt(call):
    """Each of the calls would take minutes."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    started = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert time.process_time() - started < 3


def test_ctrl_c_ends_a_long_call_and_leaves_the_model_usable(tmp_path):
    model = load(trainable=True)
    before = logprobs(model)
    interrupt(lambda: model.sample(["a"], n=4096, max_new_tokens=1000, ignore_eos=True))
    interrupt(lambda: model.forward_backward([np.ones(2000, np.int32)] * 1000))
    assert np.array_equal(logprobs(model), before) and model.step(0) == 0
    run = {"model": MODEL, "mock_data": True, "seq_length": 16, "train_iters": 100000, "device": "cpu"}
    interrupt(lambda: package.train(**run, save=tmp_path))
    done = int((tmp_path / "latest_checkpointed_iteration.txt").read_text())
    assert [step["iteration"] for step in package.train(lambda _: False, **run, save=tmp_path)] == [done + 1]


@pytest.mark.parametrize("asked", [False, True])
def test_the_callers_signal_handlers_stay_in_charge(tmp_path, asked):
    heard = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    run = {"model": MODEL, "mock_data": True, "seq_length": 16, "train_iters": 3, "device": "cpu", "save": tmp_path}
    try:
        steps = package.train(lambda _: signal.raise_signal(signal.SIGTERM), **run, exit_signal_handler=asked)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(steps) == (1 if asked else 3) == len(heard) - 1
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == str(len(steps))


RANK_SCRIPT = """
import json, sys, braid
path, documents, tensor, output = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
model = braid.load(path, trainable=True, lora_rank=2, adam_eps=1e-3, device="cpu", tensor_model_parallel_size=tensor)
own = documents[model.rank // tensor :: model.ranks // tensor]
for _ in range(2):
    model.forward_backward(own, d_logprobs=[-0.1] * len(own))
    model.step(1e-2)
model.save_adapter(output)
"""


@pytest.mark.parametrize("tensor", [1, 2])
def test_two_ranks_take_the_steps_of_one(tmp_path, tensor):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    script = (sys.executable, "-c", RANK_SCRIPT, DATA / "models" / "qwen3", json.dumps(DOCUMENTS))
    mpirun = map(str, launcher(2))
    subprocess.run([*script, "1", tmp_path / "one"], env=environment, check=True)
    subprocess.run([*mpirun, *script, str(tensor), tmp_path / "two"], env=environment, check=True, timeout=120)
    one, two = (read_values(tmp_path / name / "adapter_model.safetensors") for name in ("one", "two"))
    assert_gradients_match(two, one, 1e-3)


THREADS_SCRIPT = """
import logging, braid
logging.basicConfig(level=logging.INFO)
braid.train(hybrid_layer_pattern="-", hidden_size=8, mock_data=True, seq_length=8, train_iters=1, lr=1, device="cpu")
"""


def test_ranks_share_the_cores_of_their_node():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [*map(str, launcher(2)), sys.executable, "-c", THREADS_SCRIPT]
    environment["PYTHONPATH"] = str(ROOT / "python")
    log = subprocess.run(command, env=environment, capture_output=True, text=True, check=True, timeout=120).stderr
    assert f", {max(1, min(os.cpu_count() // 2, len(os.sched_getaffinity(0))))} thread" in log


def test_a_temperature_that_fp32_cannot_divide_by_is_refused(model):
    with pytest.raises(InputError, match="rollout_temperature is 1e-50"):
        model.score(DOCUMENTS, rollout_temperature=1e-50)


def run_example(name, *arguments):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < 80
    environment = os.environ | {"PYTHONPATH": str(ROOT / "python")}
    output = subprocess.run([sys.executable, path, *arguments], env=environment, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


def test_the_tool_environment_is_learnt():
    lines = run_example("tool_environment.py")
    rewards = [line["reward"] for line in lines]
    assert np.mean(rewards[:3]) < 0.5 and np.mean(rewards[-5:]) > 0.8


def test_dpo_prefers_what_was_chosen(tmp_path):
    load(chat_template=TEMPLATE).save(tmp_path / "model")
    pairs = [{"prompt": f"Is {n} a number?", "chosen": "Yes.", "rejected": "No!"} for n in range(8)]
    data = write_lines(tmp_path / "pairs.jsonl", pairs)
    lines = run_example("dpo.py", tmp_path / "model", data, tmp_path / "adapter", "--epochs", "5", "--lr", "3e-3")
    assert lines[0]["loss"] == pytest.approx(np.log(2), abs=1e-3) and lines[-1]["loss"] < 0.3
    tuned = package.load(tmp_path / "adapter")
    chats = [
        [{"role": "user", "content": "Is 9 a number?"}, {"role": "assistant", "content": a}] for a in ("Yes.", "No!")
    ]
    chosen, rejected = (
        (logprobs(tuned, [d]) - logprobs(tuned, [d], adapters=False))[d.loss_mask].sum()
        for d in map(tuned.chat_document, chats)
    )
    assert chosen > rejected + 1
