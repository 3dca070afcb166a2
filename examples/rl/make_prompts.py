"""Writes the prompts of the examples in this folder. No prompt occurs twice, so a slice of a file is held out."""

import json
import random
import string
from collections.abc import Callable
from pathlib import Path

WORDS = (
    "tree cat dog red blue green house water book fish bird star moon sun rain fire wood stone road car ship "
    "door hand head king city rock wind ball box bed gold ring wall farm leaf game night light paper glass table horse"
)


def digit(generator: random.Random, row: int) -> dict[str, object]:
    answer = string.digits[row % 10]
    characters = [answer, *generator.choices(string.ascii_lowercase, k=generator.randint(3, 6))]
    generator.shuffle(characters)
    return {"prompt": "".join(characters) + "=", "label": answer}


def last_word(generator: random.Random, row: int) -> dict[str, object]:
    words = generator.sample(WORDS.split(), 3)
    phrase = " ".join(words)
    return {"prompt": f'The last word of "{phrase}" is "', "label": words[-1]}


def write(name: str, make: Callable[[random.Random, int], dict[str, object]], count: int) -> None:
    generator = random.Random(0)
    lines: dict[str, None] = {}
    while len(lines) < count:
        lines[json.dumps(make(generator, len(lines))) + "\n"] = None
    Path(__file__).with_name(name).write_text("".join(lines))


if __name__ == "__main__":
    write("digit.jsonl", digit, 1200)
    write("last_word.jsonl", last_word, 192)
