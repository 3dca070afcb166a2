"""What `braid report` puts into its page, and what runs keep for it. test_report_page.py opens the page."""

import base64
import json
import math
import re

import numpy as np
import pytest
from files import DATA, read_lines
from runs import steps, write_run

STORED = DATA / "report/v1"
TINY = ["--preset", "modern", "--hybrid-layer-pattern", "*E/*-", "--hidden-size", 32, "--num-experts", 4]
TINY += ["--device", "cpu", "--threads", 1]


def unpack(packed):
    dtype = {"Int32Array": "<i4", "Float32Array": "<f4", "Float64Array": "<f8"}[packed["type"]]
    return np.frombuffer(base64.b64decode(packed["base64"], validate=True), dtype)


def series_of(run):
    return {series["name"]: unpack(series["values"]) for series in run["series"]}


@pytest.fixture
def report(braid, tmp_path):
    def runs_in_page(*arguments, **settings):
        braid("report", *arguments, "--output", tmp_path / "new/page.html", **settings)
        text = (tmp_path / "new/page.html").read_text()
        return json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])["runs"]

    return runs_in_page


def test_a_real_run_arrives_whole(braid, report, tmp_path):
    flags = [*TINY, "--seq-length", 16, "--train-iters", 12, "--log-layer-statistics", "--mock-data"]
    log = braid("train", *flags, "--save", tmp_path / "run", "--exit-interval", 10, "--eval-iters", 0).stderr
    assert re.findall(r"^(\w+):", "\n".join(log.split("\n")[:6]), re.M) == ["Model", "Device", "Data", "Run", "Time"]

    (run,) = report(tmp_path / "run")
    lines, series = read_lines(tmp_path / "run/metrics.jsonl"), series_of(run)
    for name in ("lm_loss", "grad_norm", "learning_rate", "tokens_per_second", "tflops"):
        assert series[name].tolist() == [np.float32(line[name]) for line in lines]
    assert series["mtp_loss/1"].tolist() == [np.float32(line["mtp_loss"][0]) for line in lines]
    assert series["elapsed_seconds"].tolist() == [line["elapsed_seconds"] for line in lines]
    (load,) = (grid for grid in run["grids"] if grid["name"] == "expert_load")
    assert unpack(load["values"]).reshape(10, 4).tolist() == [x["layers"][load["layer"]]["expert_load"] for x in lines]
    plan = braid.plan(*flags)
    for key in ("pattern", "parameters", "active_parameters"):
        assert run["facts"][key] == str(plan[key])
    assert run["facts"]["iterations"] == "12"


def test_the_expected_time_follows_the_pace_of_whole_rollouts(braid, tmp_path):
    slow = "while read -r line; do sleep 0.25; echo 1; done"  # half a second for a rollout of two responses
    flags = ["--prompt-data", "examples/rl/digit.jsonl", "--reward-command", slow, "--rollout-max-response-len", 1]
    flags += ["--rollout-batch-size", 1, "--n-samples-per-prompt", 2, "--num-steps-per-rollout", 2]
    metrics = tmp_path / "metrics.jsonl"
    log = braid("rl", *TINY, *flags, "--num-rollout", 3600, "--exit-interval", 3, "--metrics-file", metrics).stderr
    hours, minutes, last = re.search(r"Time: +about (?:(\d+)h )?(\d+)m.*pace of steps 3 to (\d+)", log).groups(0)
    ended = {line["iteration"]: line["elapsed_seconds"] for line in read_lines(metrics)}
    pace = (ended[int(last)] - ended[2]) / (int(last) - 2)
    assert 3600 * int(hours) + 60 * int(minutes) == pytest.approx(7200 * pace, rel=0.2)
    assert log.count("Time:") == 1


def test_rl_keeps_responses_from_best_to_worst_once_each(braid, report, tmp_path):
    seen = tmp_path / "seen.jsonl"
    judge = f"""n=0; while read -r line; do printf '%s\\n' "$line" >>'{seen}'; echo $((n % 7)); n=$((n + 1)); done"""
    flags = ["--prompt-data", "examples/rl/digit.jsonl", "--reward-command", judge, "--rollout-max-response-len", 3]
    flags += ["--rollout-batch-size", 2, "--n-samples-per-prompt", 7, "--num-rollout", 3, "--save", tmp_path / "run"]
    braid("rl", *TINY, *flags, "--exit-interval", 2)
    with open(tmp_path / "run/rollouts.jsonl", "a") as file:  # as a run that was killed after its checkpoint leaves it
        file.write('{"iteration": 3}\n{"itera')
    braid("rl", *TINY, *flags)

    kept, asked = read_lines(tmp_path / "run/rollouts.jsonl"), read_lines(seen)
    assert [line["rollout"] for line in kept] == [1, 2, 3]
    for line, group in zip(kept, (asked[0:7], asked[14:21], asked[28:35]), strict=True):
        assert (line["prompt"], line["label"]) == (group[0]["prompt"], group[0]["label"])
        shown = [(r["reward"], r["text"].removesuffix("\0"), r["tokens"]) for r in line["responses"]]
        assert shown == [(n, group[n]["response"], len(group[n]["output_ids"])) for n in (6, 4, 2, 0)]
    assert [sample["responses"] for sample in report(tmp_path / "run")[0]["samples"]] == [x["responses"] for x in kept]


def test_stored_files_of_version_1_are_read(report):
    (run,) = report(STORED)
    assert (run["facts"]["pattern"], run["facts"]["parameters"]) == ("ME*E/*E", "160300")
    assert [sample["prompt"] for sample in run["samples"]] == [
        x["prompt"] for x in read_lines(STORED / "rollouts.jsonl")
    ]


@pytest.mark.parametrize(
    ("text", "losses"),
    [
        pytest.param('{"iteration":1,"lm_loss":2}\n{"iteration":2,"lm_lo', [2], id="a line half written"),
        pytest.param('{"iteration":1,"lm_loss":2}\n{"iteration":2,"lm_loss":3}', [2, 3], id="no last newline"),
        pytest.param('\ufeff{"iteration":1,"lm_loss":2}\r\n\r\n', [2], id="saved on Windows"),
        pytest.param('{"iteration":1,"lm_loss":null}\n{"iteration":2,"lm_loss":NaN}\n', [math.nan] * 2, id="no number"),
        pytest.param('{"iteration":1,"lm_loss":"x","layers":{"a":1},"b":[{}]}\n', [], id="other types"),
        pytest.param("", [], id="no step yet"),
    ],
)
def test_metrics_files_as_they_come(report, tmp_path, text, losses):
    (tmp_path / "m.jsonl").write_text(text)
    np.testing.assert_array_equal(series_of(report(tmp_path / "m.jsonl")[0]).get("lm_loss", []), losses)


def test_layer_statistics_are_means_over_spans(report, tmp_path):
    lines = steps(200, layers=lambda i: {"decoder.layers.1": {"expert_load": [i, 7]}})
    (run,) = report(write_run(tmp_path / "run", lines))
    assert unpack(run["spans"]).tolist() == list(range(4, 201, 4))
    assert unpack(run["grids"][0]["values"]).reshape(50, 2).tolist() == [[end - 1.5, 7] for end in range(4, 201, 4)]


def test_many_long_rollouts_are_thinned_and_cut_between_characters(report, tmp_path):
    rollouts = [{"rollout": n, "prompt": "a" + "\u4e16" * 3000 + "z", "responses": []} for n in range(1, 251)]
    samples = report(write_run(tmp_path / "run", [], rollouts=rollouts))[0]["samples"]
    assert (len(samples), samples[0]["rollout"], samples[-1]["rollout"]) == (100, 1, 250)
    head, left_out, tail = re.fullmatch(
        r"(a.+)\n\[... (\d+) bytes left out ...\]\n(.+z)", samples[0]["prompt"]
    ).groups()
    assert len((head + tail).encode()) + int(left_out) == 9002


def test_names_and_options(report, tmp_path):
    options = {"lr": 0.5, "wandb-project": "private", "metrics-file": "elsewhere.jsonl"}
    for name in ("a/run", "b/run", "b/other"):
        write_run(tmp_path / name, steps(1), options)
    (tmp_path / "elsewhere.jsonl").write_text('{"iteration": 9}\n')
    cases = {("a/run/", "b/other/metrics.jsonl"): ["run", "other"], ("a/run", "b/run"): ["a/run", "b/run"]}
    for arguments, names in (cases | {("a/run", "b/run", "--labels", "A", "B"): ["A", "B"]}).items():
        runs = report(*arguments, cwd=tmp_path)
        assert [run["name"] for run in runs] == names
    assert runs[0]["options"] == {"lr": "0.5", "metrics-file": "elsewhere.jsonl"}
    assert series_of(runs[0])["iteration"].tolist() == [9]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", '{"iteration":1}\n\n{"iter\n{"iteration":3}\n', "metrics.jsonl:3: this is not valid JSON"),
        ("metrics.jsonl", '{"text":"data"}\n', "metrics.jsonl:1: this line has no whole number as its iteration"),
        ("metrics.jsonl", '{"iteration":5}\n{"iteration":1}\n', "metrics.jsonl:2: step 1 follows step 5"),
        ("metrics.jsonl", '{"iteration":1,"a":[[1]]}\n{"iteration":2,"a":[[1,2]]}\n', "has 2 entries, but earlier"),
        ("facts.json", '{"format_version":2}', "facts.json: its format_version is 2"),
        ("rollouts.jsonl", '{"format_version":1}\n', "rollouts.jsonl:1: this line has no list of responses"),
        ("run.json", "[]", "run.json must hold a JSON object"),
    ],
)
def test_bad_files_are_refused_and_leave_no_page(braid, tmp_path, name, text, message):
    (write_run(tmp_path / "run", steps(1)) / name).write_text(text)
    assert message in braid.refused("report", "run", "--output", "page.html", cwd=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runs/a", "needs runs and --output"),
        ("--output p.html", "needs runs and --output"),
        ("runs --output p.html", "as in runs/*"),
        ("runs/b --output p.html", "runs/b"),
        ("runs/a --output runs/a/metrics.jsonl", "a run's file"),
        ("runs/a --output p.html --labels A B", "--labels has 2"),
        ("runs/a --output p.html --lr 1", "has no use for --lr"),
    ],
)
def test_bad_flags_are_refused(braid, tmp_path, arguments, message):
    write_run(tmp_path / "runs/a", steps(1))
    assert message in braid.refused("report", *arguments.split(), cwd=tmp_path)
