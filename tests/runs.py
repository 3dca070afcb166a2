"""Run directories with made-up metrics, for the tests of `braid report`."""

from files import write_lines


def write_run(directory, lines, options=None, rollouts=None, **facts):
    directory.mkdir(parents=True)
    write_lines(directory / "metrics.jsonl", lines)
    if options:
        write_lines(directory / "run.json", [options])
    if facts:
        write_lines(directory / "facts.json", [{"format_version": 1, **facts}])
    if rollouts:
        write_lines(directory / "rollouts.jsonl", [{"format_version": 1, **rollout} for rollout in rollouts])
    return directory


def steps(count, **metrics):
    """A line for each step from 1. A metric is a function of the step."""
    return [{"iteration": i, **{name: at(i) for name, at in metrics.items()}} for i in range(1, count + 1)]
