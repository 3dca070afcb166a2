"""braid rl: what it trains on, its rewards, and its runs."""

import time

import numpy as np
import pytest
from conftest import ROOT
from files import DATA, assert_gradients_match, read_lines, read_tensors, read_values, write_lines
from models import files_of, flags, fresh_weights, score
from rl_task import HYBRID, Task, assert_metrics_match, python

LLAMA = ("--model", DATA / "models/llama")


@pytest.fixture
def task(braid, tmp_path):
    return Task(braid, tmp_path)


def test_a_hybrid_learns_from_rewards_alone(braid, tmp_path):
    prompts = write_lines(
        tmp_path / "p.jsonl", [{"input": f"{n} {d}", "label": "23"[d]} for n in range(8) for d in (0, 1)]
    )
    model = flags("M*E", "--mamba-head-dim", 16, "--mamba-state-dim", 16)
    model += ("--moe-ffn-hidden-size", 16, "--num-experts", 2, "--moe-aux-loss-coeff", 0)
    run = ("--prompt-data", prompts, "--reward", "exact", "--rollout-max-response-len", 1, "--n-samples-per-prompt", 32)
    more = ("--num-epoch", 60, "--lr", 1e-2, "--entropy-coef", 0.02, "--threads", 1)
    more += ("--eval-prompt-data", "same", prompts)
    braid("rl", *model, *run, *more, "--metrics-file", tmp_path / "metrics.jsonl", "--device", "cpu")
    lines = read_lines(tmp_path / "metrics.jsonl")
    assert lines[0]["initial_eval_reward"] < 0.3 and lines[-1]["eval_same_reward"] == lines[-1]["eval_reward"] > 0.8


@pytest.mark.parametrize("replay", [(), ("--use-rollout-routing-replay",)], ids=["own routes", "replayed"])
def test_sampler_and_trainer_agree_before_and_after_an_update(task, device, replay):
    """300 tokens after a grid of digits, at a temperature and a top-p that change the distribution."""
    grid = "\n".join(" ".join(str((row * column) % 3) for column in range(9)) for row in range(9))
    write_lines(task.prompts, [{"prompt": grid}, {"prompt": "1"}])
    task.stops = ()
    sampling = ("--rollout-max-response-len", 300, "--rollout-temperature", 0.7, "--rollout-top-p", 0.8)
    run = ("--num-rollout", 2, "--n-samples-per-prompt", 2, "--use-tis", "--device", device, "--fp32")
    lines = task.run("run", *sampling, *run, *replay, "--enable-mtp-training")
    assert max(len(sample["output_ids"]) for sample in task.asked()) == 300
    for line in lines:
        assert line["grad_norm"] > 0 and line["logprob_gap_max"] < 1e-4 and line["tis_abs"] < 1e-5


def test_a_step_follows_the_gradient_of_the_sampled_ids(braid, task, tmp_path):
    """The first moment after one step is a tenth of the gradient, which `score` gives for each response alone."""
    start = fresh_weights(braid, tmp_path / "start", HYBRID)
    model = ("--model", start)
    [line] = task.run("run", "--num-rollout", 1, "--clip-grad", 0, "--max-tokens-per-gpu", 40, model=model)
    asked = task.asked()
    rewards = np.array([sum(sample["output_ids"]) % 5 for sample in asked], float).reshape(2, 4)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-6)
    expected = {}
    for sample, advantage in zip(asked, advantages.flat, strict=True):
        prompt, response = list(sample["prompt"].encode()), sample["output_ids"]
        record = {"input_ids": prompt + response, "loss_mask": [0] * len(prompt) + [1] * len(response)}
        data = write_lines(tmp_path / "one.jsonl", [record])
        braid("score", *model, "--data-path", data, "--grads", tmp_path / "g.safetensors", "--device", "cpu")
        for name, values in read_values(tmp_path / "g.safetensors").items():
            expected[name] = expected.get(name, 0) + advantage * values / len(asked)
    moments = read_values(tmp_path / "run/iter_0000001/first_moment.safetensors")
    assert_gradients_match({name: 10 * moments[name] for name in expected}, expected)
    assert line["reward"] == rewards.mean()
    assert line["first"] == np.mean([sample["output_ids"][0] for sample in asked])
    assert line["reward_loss"] == 2 and "note" not in line
    assert [(s["label"], s["metadata"]) for s in asked] == [(0, {"row": 0})] * 4 + [(1, {"row": 1})] * 4


def test_ids_that_the_tokenizer_would_merge_reach_the_loss_unchanged(braid, task, tmp_path):
    model = (*flags("*-"), "--tokenizer-model", DATA / "tokenizers/gpt2.json")
    write_lines(task.prompts, [{"prompt": [5, 6, 7]}])
    [line] = task.run(
        "run", "--rollout-batch-size", 1, "--rollout-max-response-len", 60, "--n-samples-per-prompt", 16, model=model
    )
    asked = task.asked()
    texts = write_lines(tmp_path / "texts.jsonl", [{"prompt": sample["response"] or "x"} for sample in asked])
    again = braid.json_lines("generate", *model, "--data-path", texts, "--max-new-tokens", 0, "--json")
    assert any(a["input_ids"][:5] != s["output_ids"][:5] for a, s in zip(again, asked, strict=True))
    logprobs, _ = score(
        braid, tmp_path, model, [[5, 6, 7, *sample["output_ids"]] for sample in asked], "--device", "cpu"
    )
    assert line["lm_loss"] == pytest.approx(-np.mean([value for row in logprobs for value in row[2:]]), abs=1e-5)


def test_batching_changes_nothing(task):
    run = ("--num-rollout", 2, "--num-steps-per-rollout", 2, "--enable-mtp-training")
    run += ("--use-kl-loss", "--kl-loss-coef", 0.1)
    packed = task.run("packed", *run)
    apart = task.run("apart", *run, "--micro-batch-size", 1, "--max-batch-size", 3, "--recompute-granularity", "full")
    assert [line["rollout"] for line in packed] == [1, 1, 2, 2]
    assert packed[1]["ppo_kl"] != 0 and packed[2]["kl"] != 0
    assert_metrics_match(apart, packed)


def test_mtp_is_trained_apart_or_carried_along(braid, task, tmp_path):
    start = fresh_weights(braid, tmp_path / "start", HYBRID)
    before, model = read_tensors(start), ("--model", start)

    def changed(name):
        return {key for key, tensor in read_tensors(tmp_path / name / "iter_0000002").items() if tensor != before[key]}

    mtp = {key for key in before if key.startswith("mtp.")}
    plain = task.run("plain", "--num-rollout", 2, model=model)
    both = task.run("both", "--num-rollout", 2, "--enable-mtp-training", model=model)
    assert "mtp_loss" not in plain[0] and both[0]["mtp_loss"][0] > 0
    assert (changed("plain"), changed("both")) == (set(before) - mtp, set(before))
    trained = [read_values(tmp_path / name / "iter_0000002") for name in ("plain", "both")]
    assert all(np.array_equal(trained[0][key], trained[1][key]) for key in set(before) - mtp)

    task.reward = ("--reward", "exact")  # which nothing earns
    task.run("idle", "--num-rollout", 2, "--enable-mtp-training", "--weight-decay", 0, model=model)
    assert changed("idle") == mtp


@pytest.mark.parametrize("flag", ["--use-rollout-routing-replay", "--use-routing-replay"])
def test_replay_keeps_the_experts_while_the_routers_move(task, flag):
    """Both steps take one prompt, and the second's load is known from a run that does not learn."""
    run = ("--num-rollout", 1, "--num-steps-per-rollout", 2, "--log-layer-statistics", "--enable-mtp-training")

    def loads(name, *more):
        layers = task.run(name, *run, *more)[1]["layers"]
        return {place: layer["expert_load"] for place, layer in layers.items() if "expert_load" in layer}

    still, free, forced = loads("still", "--lr", 0), loads("free", "--lr", 0.05), loads("forced", "--lr", 0.05, flag)
    assert len(still) == 3
    unrouted = 4 * 2  # the last token of each response was never an input to the sampler, and picks its own 2 experts
    for place, load in still.items():
        assert np.abs(np.subtract(free[place], load)).sum() / 2 > unrouted
        assert (np.abs(np.subtract(forced[place], load)).sum() / 2 <= unrouted) == place.startswith("decoder")


RESUMED = {
    "MTP, replay and router biases": """--enable-mtp-training --use-rollout-routing-replay --num-steps-per-rollout 2
        --advantage-estimator gspo --moe-router-score-function sigmoid --moe-router-enable-expert-bias""",
    "a reference that moves": "--advantage-estimator reinforce_plus_plus --kl-coef 0.1 --ref-update-interval 2",
    "adapters and a filter": """--lora-rank 2 --use-kl-loss --kl-loss-coef 0.1 --n-samples-per-prompt 2
        --dynamic-sampling-filter-path a.check_reward_nonzero_std""",
}


@pytest.mark.parametrize("more", RESUMED.values(), ids=RESUMED)
def test_a_resumed_run_is_the_run_that_never_stopped(task, tmp_path, more):
    run = (*more.split(), "--num-rollout", 5, "--rollout-shuffle", "--keep-last", 1)
    run += ("--eval-prompt-data", task.prompts, "--eval-interval", 2)
    whole = task.run("whole", *run)
    assert len(task.run("parts", *run, "--exit-interval", 3)) < len(whole)
    assert task.run("parts", *run) == whole
    assert whole[-1]["grad_norm"] > 0
    kept = [
        {p: data for p, data in files_of(tmp_path / name).items() if len(p.parts) > 1} for name in ("whole", "parts")
    ]
    assert kept[0] == kept[1]


def test_the_reference_is_the_starting_model(braid, task, tmp_path):
    """With adapters it is the model without them, which must score as a second copy of the weights does."""
    start = fresh_weights(braid, tmp_path / "start", HYBRID)
    run = ("--num-rollout", 3, "--lora-rank", 2, "--use-kl-loss", "--kl-loss-type", "k2", "--lr", 0.02)
    own = task.run("own", *run, model=("--model", start))
    assert own[0]["kl"] < 1e-10 < 1e-4 < own[2]["kl"]
    assert_metrics_match(task.run("copy", *run, "--ref-load", f"{start}/", model=("--model", start)), own)
    assert max(line["logprob_gap_max"] for line in own) < 1e-4  # so every adapter acts in sampling too
    sample = ("generate", "--model", tmp_path / "own/adapter", "--prompt", "7", "--num-samples", 7)
    sample += ("--max-new-tokens", 5, "--json", "--device", "cpu")
    assert braid.json_lines(*sample, "--max-batch-size", 1) == braid.json_lines(*sample)

    moving = task.run("moving", *run[:2], *run[4:], "--ref-update-interval", 2)
    assert [line["kl"] < 1e-10 for line in moving] == [True, False, True]


def test_the_filter_replaces_groups_whose_rewards_are_equal(task):
    script = (
        "import json, sys\nfor n, line in enumerate(sys.stdin): print(n % 2 * (json.loads(line)['label'] % 3 == 0))"
    )
    task.reward = ("--reward-command", python(script))
    lines = task.run("run", "--num-rollout", 2, "--dynamic-sampling-filter-path", "check_reward_nonzero_std")
    assert [(line["groups_sampled"], line["reward"]) for line in lines] == [(4, 0.25), (6, pytest.approx(1 / 6))]


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("sys.exit(3)", "status 3"),
        ("time.sleep(60)", "raise --reward-timeout"),
        ("print('nan')", "finite number"),
        ("print('{\"score\": 1}')", '{"reward": NUMBER}'),
        ("print('1\\n' * 20, end='')", "more lines"),
    ],
)
def test_a_reward_command_that_fails_stops_the_run_and_loses_nothing(braid, task, tmp_path, failure, words):
    script = "import sys, time\nfor n, line in enumerate(sys.stdin):\n    {} if n == 16 else print(len(line) % 3)"
    run = ("rl", *LLAMA, *task.flags, "--save", tmp_path / "run")
    timeout = ("--reward-timeout", 3 if "sleep" in failure else 60)
    started = time.monotonic()
    assert words in braid.refused(*run, "--reward-command", python(script.replace("{}", failure)), *timeout)
    assert time.monotonic() - started < 40
    assert (tmp_path / "run/latest_checkpointed_iteration.txt").read_text() == "2"
    braid(*run, "--reward-command", python(script.replace("{}", "0")))
    assert [line["iteration"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2, 3]


def test_the_reward_sees_a_stop_string_but_no_end_token(task):
    task.stops = ("--rollout-stop", *"aeiou")
    prompts = ("--prompt-data", f"{task.prompts}@[-2:]")
    task.run("run", *prompts, "--n-samples-per-prompt", 64, "--rollout-max-response-len", 40, model=flags("*-"))
    by_finish = {
        reason: [s for s in task.asked() if s["finish_reason"] == reason] for reason in ("end", "stop", "length")
    }
    assert all(by_finish.values()) and {sample["label"] for sample in task.asked()} == {4, 5}
    assert all(s["response"] == bytes(s["output_ids"][:-1]).decode(errors="replace") for s in by_finish["end"])
    assert all(s["response"][-1] in "aeiou" and not set(s["response"][:-1]) & set("aeiou") for s in by_finish["stop"])
    assert all(len(s["output_ids"]) == 40 for s in by_finish["length"])


def test_special_tokens_can_be_kept_from_the_reward(task):
    model = (*flags("*-"), "--tokenizer-model", DATA / "tokenizers/smollm2.json")
    task.stops = ()

    def responses(name, *more):
        task.run(name, "--num-rollout", 1, "--rollout-max-response-len", 200, *more, model=model)
        return "".join(sample["response"] for sample in task.asked())

    shown, skipped = responses("shown"), responses("skipped", "--rollout-skip-special-tokens")
    assert "<pad>" in shown and "<pad>" not in skipped and "<unk>" in skipped


def test_the_export_keeps_every_tensor_of_its_source(task, tmp_path):
    source = DATA / "models/deepseek_v3_mtp"
    task.run("run", "--num-rollout", 1, "--lr", 0, "--moe-router-bias-update-rate", 0, model=("--model", source))
    assert read_tensors(tmp_path / "run/hf") == read_tensors(source)


def test_prompts_take_the_chat_template(braid, task):
    template = ("--chat-template", ROOT / "examples/chat_template.jinja")
    messages = [{"role": "user", "content": "Hi"}]
    write_lines(task.prompts, [{"prompt": "too long " * 30}, {"prompt": "Hi"}, {"prompt": messages}])
    task.run("run", *template, "--apply-chat-template", "--rollout-max-prompt-len", 100, model=LLAMA)
    [expected] = braid.json_lines(
        "generate", *LLAMA, *template, "--chat", "--prompt", "Hi", "--max-new-tokens", 0, "--json"
    )
    assert len(expected["input_ids"]) > 2
    assert [list(sample["prompt"].encode()) for sample in task.asked()] == [expected["input_ids"]] * 8


@pytest.mark.parametrize(
    ("record", "more", "words"),
    [
        ({"prompt": "a", "label": "1"}, ("--n-samples-per-prompt", 1), "every advantage under grpo is 0"),
        ({"prompt": "a", "label": "1"}, ("--reward", "maths"), "Choose from: exact, regex"),
        ({"prompt": "a", "label": "1"}, ("--reward-command", "cat"), "two rewards"),
        ({"prompt": "a", "label": "1"}, ("--advantage-estimator", "ppo"), "needs a critic"),
        ({"prompt": "a", "label": "1"}, ("--enable-mtp-training",), "no MTP layers"),
        ({"prompt": "a", "label": "1"}, ("--kl-loss-coef", 0.1), "without --use-kl-loss"),
        ({"prompt": "a", "label": "1"}, ("--use-tis", "--use-rollout-logprobs"), "Keep one"),
        ({"prompt": "a", "label": "1"}, ("--global-batch-size", 9), "only 8 responses"),
        ({"prompt": "a", "label": "1"}, ("--rollout-batch-size", 2), "only 1 prompts"),
        ({"prompt": "a", "label": "1"}, ("--hidden-dropout", 0.1), "Pass 0"),
        ({"prompt": "a", "label": "1"}, ("--eval-interval", 1), "--eval-prompt-data"),
        ({"prompt": "a", "label": "1"}, ("--train-iters", 1), "no use for --train-iters"),
        ({"prompt": "ab", "label": "1"}, ("--rollout-max-context-len", 2), "every prompt has more than 1"),
        ({"question": "a", "label": "1"}, (), 'p.jsonl:1: this record has no "prompt"'),
        ({"prompt": "a", "answer": "1"}, (), "--label-key"),
        ({"prompt": "", "label": "1"}, (), "the prompt is empty"),
        ({"prompt": [1, 256], "label": "1"}, (), "0 to 255"),
        ({"prompt": "a", "label": ["1"]}, (), "a text or a number"),
        ({"prompt": "a", "label": "("}, ("--reward", "regex"), "p.jsonl:1: '(' is no regular expression"),
        ({"prompt": "a", "label": "x", "metadata": {"rm_type": "dapo"}}, (), "dapo takes integers"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(braid, tmp_path, record, more, words):
    prompts = write_lines(tmp_path / "p.jsonl", [record])
    run = ("rl", *LLAMA, "--prompt-data", prompts, "--reward", "exact", "--save", tmp_path / "run")
    assert words in braid.refused(*run, *more)
    assert not (tmp_path / "run").exists()


def test_a_reward_command_may_name_its_numbers_as_braid_names_lists(task):
    answer = '{"reward": 1, "mtp_loss": 2, "z_loss": 3, "z_loss_per_layer": 4}'
    task.reward = ("--reward-command", python(f"import sys\nfor line in sys.stdin: print('{answer}')"))
    [line] = task.run("run", "--num-rollout", 1, model=LLAMA)
    assert (line["mtp_loss"], line["z_loss_per_layer"]) == (2, 4)


def test_an_interval_for_a_reference_that_is_not_there_gets_a_warning(braid, task):
    result = braid("rl", *LLAMA, *task.flags, *task.reward, "--num-rollout", 1, "--ref-update-interval", 1)
    assert "--ref-update-interval has no effect" in result.stderr
