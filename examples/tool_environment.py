"""GRPO in an environment of two turns: call a tool, read what it returns, answer. It takes seconds on a laptop.

The task "c?" asks what is in drawer c. The model writes a drawer's letter, the tool writes "=7>", and the model
answers. The drawers are filled anew for each task, so only a right call and a right reading earn a reward.
"""

import json

import braid
import numpy as np

DRAWERS, DIGITS, TASKS, GROUP = "abcd", "0123456789", 8, 8
generator = np.random.default_rng(0)
model = braid.load(
    preset="modern",
    hybrid_layer_pattern="G-",
    hidden_size=32,
    ffn_hidden_size=64,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    init_method_std=0.3,
    max_batch_size=TASKS * GROUP,
    trainable=True,
)


def pick(choices: str) -> str:
    return choices[generator.integers(len(choices))]


def tool(drawers: dict[str, str], call: str | None) -> str:
    return f"={drawers.get(call or '', 'x')}>"


def rollout() -> tuple[list[braid.Document], np.ndarray]:
    """Returns GROUP episodes of each task, and their rewards."""
    tasks = [(pick(DRAWERS), {name: pick(DIGITS) for name in DRAWERS}) for _ in range(TASKS)]
    calls = model.sample([f"{asked}?" for asked, _ in tasks], n=GROUP, max_new_tokens=1)
    tasks = [task for task in tasks for _ in range(GROUP)]

    # An episode grows by ids, never by text that is tokenised again. The tool's tokens are not learnt.
    prompts = [
        call.document().extended(model.encode(tool(drawers, call.text), add_special_tokens=False))
        for call, (_, drawers) in zip(calls, tasks, strict=True)
    ]
    answers = model.sample(prompts, max_new_tokens=1)
    rewards = [answer.text == drawers[asked] for answer, (asked, drawers) in zip(answers, tasks, strict=True)]
    return [answer.document() for answer in answers], np.array(rewards, float)


# A fresh model first learns the form of an episode, from a teacher who opens a drawer at random.
for _ in range(60):
    digits = [pick(DIGITS) for _ in range(32)]
    model.forward_backward([f"{pick(DRAWERS)}?{pick(DRAWERS)}={digit}>{digit}" for digit in digits])
    model.step(lr=1e-2)

for step in range(1, 101):
    episodes, rewards = rollout()
    groups = rewards.reshape(TASKS, GROUP)
    advantages = (groups - groups.mean(1, keepdims=True)) / (groups.std(1, keepdims=True) + 1e-6)
    for episode, advantage in zip(episodes, advantages.flat, strict=True):
        episode.advantages = advantage
    metrics = model.forward_backward(episodes, "grpo", entropy_coef=0.1)
    model.step(lr=3e-3)
    print(json.dumps({"step": step, "reward": rewards.mean(), "gap": metrics["logprob_gap_max"]}), flush=True)
