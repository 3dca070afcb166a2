"""Where two features meet: what one command writes and the next one takes."""

import models
import pytest
from chats import TEMPLATES, assistant, user, write_tokenizer
from files import DATA, read_json, read_lines, write_lines
from layouts import layout
from megatron import golden_run, unpacked
from rl_task import HYBRID, Task, python

SMALL = (*models.flags("*-"), "--threads", 1)
LLAMA = ("--model", DATA / "models/llama")

pytestmark = pytest.mark.usefixtures("own_python")


@pytest.mark.parametrize("adapters", [(), ("--lora-rank", 8, "--target-modules", "all-linear", "lm_head")])
def test_a_given_template_and_its_end_of_turn_reach_every_form_of_the_model(braid, tmp_path, adapters):
    """The template ends an answer with <|end|>, which is not the tokenizer's end token."""
    tokenizer = write_tokenizer(tmp_path / "tokenizer", "indexed", end_token="<|bos|>")
    base = models.fresh_weights(braid, tmp_path / "base", SMALL, "--tokenizer-model", tokenizer).parent / "hf"
    chats = write_lines(tmp_path / "chats.jsonl", [{"messages": [user("Q"), assistant("Z")]}] * 4)
    template = ("--chat-template", TEMPLATES / "plain.jinja")
    run = ("--data-path", chats, "--seq-length", 64, "--train-iters", 40, "--lr", 0.01, "--threads", 1)
    models.train(braid, tmp_path / "run", "--model", base, *run, *template, *adapters)

    def answer(model, *more):
        prompt = ("--chat", "--prompt", "Q", "--temperature", 0, "--max-new-tokens", 9, "--json", "--threads", 1)
        line = braid.json_lines("generate", "--model", model, *prompt, *more)[0]
        return line["input_ids"], line["text"], line["finish_reason"]

    expected = answer(tmp_path / "run/hf")
    assert expected[1:] == ("Z", "end")
    assert answer(tmp_path / "run") == expected
    for form in ("hf", "megatron"):
        braid("convert", "--model", tmp_path / "run", "--to", form, "--output", tmp_path / form)
        assert answer(tmp_path / form) == expected
    (tmp_path / "hf/generation_config.json").unlink()
    assert answer(tmp_path / "hf", *template) == expected


@pytest.mark.parametrize("name", ["sequence+expert", "fsdp+pipeline"])
def test_ranks_write_the_megatron_checkpoint_of_one_process(braid, tmp_path, name):
    source = models.fresh_weights(braid, tmp_path / "source", HYBRID, "--mamba-num-groups", 2, "--lora-rank", 2)
    convert, where = ("convert", "--model", source, "--to", "megatron", "--threads", 1), layout(name)
    braid(*convert, "--output", tmp_path / "one")
    braid(*convert, "--output", tmp_path / "many", *where.flags, ranks=where.ranks)
    assert models.files_of(tmp_path / "many/iter_0000001") == models.files_of(tmp_path / "one/iter_0000001")


def test_the_test_part_is_measured_as_the_validation_part_is(braid, tmp_path):
    prefix = DATA / "megatron/data/small_text_document"
    run = (*SMALL, "--seq-length", 16, "--train-iters", 2, "--global-batch-size", 2, "--eval-iters", 2)

    def steps(name, *data, **settings):
        log = braid("train", *run, *data, "--save", tmp_path / name, **settings).stderr
        return read_lines(tmp_path / name / "metrics.jsonl"), log

    expected = steps("validated", "--data-path", prefix, "--split", "6,4,0")[0][1]
    tested, log = steps("tested", "--data-path", prefix, "--split", "6,0,4", ranks=2)
    assert "test_loss" not in expected and "test_loss" not in tested[0]
    assert tested[1]["test_loss"] == pytest.approx(expected["validation_loss"], rel=1e-5)
    assert " validation loss at iteration 2 on test set | lm loss value: " in log

    whole = steps("whole", "--train-data-path", prefix, "--valid-data-path", prefix, "--test-data-path", prefix)[0][1]
    assert whole["test_loss"] == whole["validation_loss"]


@pytest.mark.parametrize("flag", ["--split", "--valid-data-path"])
def test_data_that_is_set_aside_is_validated_without_an_interval(braid, tmp_path, flag):
    data = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": "bc"}] * 8)
    held_out = (flag, "1,1,0" if flag == "--split" else data)
    lines = models.train(braid, tmp_path / "run", *LLAMA, "--data-path", data, "--seq-length", 8, "--lr", 0, *held_out)
    assert lines[-1]["validation_loss"] == pytest.approx(lines[-1]["lm_loss"], rel=1e-5)


def rates(lines):
    return [line["learning_rate"] for line in lines]


def test_megatrons_schedule_is_adopted_and_handed_on(braid, tmp_path):
    run, steps = golden_run("gpt")
    other = ("--lr", 0.5, "--lr-decay-style", "constant", "--weight-decay", 9, "--use-checkpoint-opt-param-scheduler")
    start = ("--load", unpacked("gpt_reshardable", tmp_path), "--exit-interval", 3)
    for _ in range(2):
        lines = models.train(braid, tmp_path / "run", *run, *other, *start)
    assert rates(lines) == pytest.approx(rates(steps[6:]), abs=1e-14)
    assert [line["lm_loss"] for line in lines] == pytest.approx([step["lm_loss"] for step in steps[6:]], abs=1e-4)


def test_an_adopted_schedule_keeps_its_end_in_a_longer_run(braid, tmp_path):
    run = (*SMALL, "--mock-data", "--seq-length", 8, "--global-batch-size", 2, "--eval-iters", 0, "--min-lr", 1e-3)
    run += ("--lr-decay-style", "linear", "--lr-warmup-fraction", 0, "--exit-interval", 2)
    models.train(braid, tmp_path, *run, "--train-iters", 4, "--lr", 5e-3)
    for _ in range(2):
        lines = models.train(braid, tmp_path, *run, "--train-iters", 6, "--use-checkpoint-opt-param-scheduler")
    assert rates(lines) == pytest.approx([5e-3, 4e-3, 3e-3, 2e-3, 1e-3, 1e-3])


def test_a_reward_that_fails_in_an_evaluation_loses_no_rollout(braid, tmp_path):
    task = Task(braid, tmp_path)
    script = "import sys\nfor n, line in enumerate(sys.stdin):\n    sys.exit(3) if n == {} else print(len(line) % 3)"
    evaluations = ("--eval-prompt-data", task.prompts, "--eval-interval", 2, "--skip-eval-before-train")
    run = ("rl", *LLAMA, *task.flags, *evaluations, "--num-steps-per-rollout", 2)
    failing, sound = (("--reward-command", python(script.format(at))) for at in (18, -1))
    assert "status 3" in braid.refused(*run, *failing, "--save", tmp_path / "broken")
    assert (tmp_path / "broken/latest_checkpointed_iteration.txt").read_text() == "4"
    for name in ("broken", "whole"):
        braid(*run, *sound, "--save", tmp_path / name)
    assert models.files_of(tmp_path / "broken/hf") == models.files_of(tmp_path / "whole/hf")
    assert len(read_lines(tmp_path / "broken/metrics.jsonl")) == 6


def test_the_reference_of_a_run_from_an_adapter_has_that_adapter(braid, tmp_path):
    task = Task(braid, tmp_path)
    run = ("--num-rollout", 2, "--use-kl-loss", "--kl-loss-type", "k2", "--lr", 0.02, "--exit-interval", 1)
    task.run("first", *run, "--lora-rank", 2, model=LLAMA)
    loaded = task.run("loaded", *run, "--lora-rank", 2, "--load", tmp_path / "first", model=LLAMA)
    assert loaded[0]["kl"] > 1e-4  # that run started from the base
    for _ in range(2):
        lines = task.run("second", *run, model=("--model", tmp_path / "first"))
    assert lines[0]["kl"] < 1e-10 < 1e-4 < lines[1]["kl"]


def test_only_rl_minds_a_change_of_the_average(braid, tmp_path):
    task = Task(braid, tmp_path)
    task.run("rl", "--exit-interval", 1, model=LLAMA)
    again = ("rl", *LLAMA, *task.flags, *task.stops, *task.reward, "--save", tmp_path / "rl")
    assert "--calculate-per-token-loss" in braid.refused(*again, "--calculate-per-token-loss")
    run = (*SMALL, "--mock-data", "--seq-length", 8, "--train-iters", 2, "--exit-interval", 1, "--eval-iters", 0)
    models.train(braid, tmp_path / "train", *run)
    assert len(models.train(braid, tmp_path / "train", *run, "--calculate-per-token-loss")) == 2


def test_the_flags_of_miles_scripts(braid, tmp_path):
    task = Task(braid, tmp_path)
    held_out = write_lines(tmp_path / "held_out.jsonl", [{"question": "1=", "answer": "one"}])
    wandb = ("--use-wandb", "--wandb-group", "g", "--wandb-key", "hush", "--disable-wandb-random-suffix")
    keys = ("--eval-prompt-data", held_out, "--eval-input-key", "question", "--eval-label-key", "answer")
    run = ("rl", *LLAMA, *task.flags, *task.reward, "--num-rollout", 1)
    log = braid(*run, *wandb, *keys, "--data-pad-size-multiplier", 128, "--save", tmp_path / "run").stderr
    assert "wandb sync" in log and "hush" not in log and "hush" not in str(read_json(tmp_path / "run/run.json"))
    assert task.asked()[0]["label"] == "one"
    for flag, mend in (("--rm-url", "--reward-command"), ("--custom-config-path", "--use-tis")):
        message = braid.refused(*run, flag, "x")
        assert f"{flag} is not supported" in message and mend in message


def test_a_launch_scripts_log_flags_serve_every_command_with_a_model(braid, tmp_path):
    flags = ("--log-throughput", "--log-timers-to-tensorboard", "--log-memory-to-tensorboard")
    found = models.score(braid, tmp_path, LLAMA, [[1, 2, 3]], *flags, "--log-validation-ppl-to-tensorboard")
    assert found == models.score(braid, tmp_path, LLAMA, [[1, 2, 3]])


def test_a_misspelt_older_spelling_gets_its_suggestion(braid):
    assert "Did you mean --hybrid-override-pattern?" in braid.refused("plan", "--hybrid-overide-pattern", "M")
