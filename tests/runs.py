"""Run directories with made-up metrics, for the tests of `braid report`."""

import json


def write_run(directory, lines, options=None, rollouts=None, **facts):
    directory.mkdir(parents=True)
    (directory / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    if options:
        (directory / "run.json").write_text(json.dumps(options))
    if facts:
        (directory / "facts.json").write_text(json.dumps({"format_version": 1, **facts}))
    if rollouts:
        text = "".join(json.dumps({"format_version": 1, **rollout}) + "\n" for rollout in rollouts)
        (directory / "rollouts.jsonl").write_text(text)
    return directory


def steps(count, **metrics):
    """A line for each step from 1. A metric is a function of the step."""
    return [{"iteration": i, **{name: at(i) for name, at in metrics.items()}} for i in range(1, count + 1)]
