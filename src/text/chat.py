"""Renders chat templates as transformers does, and finds the assistant's part of the text. See chat.c.

The first line of input holds the templates and their variables. Each later line is a conversation, and is answered by
{"text": ..., "spans": [start, end, ...]}, with offsets in bytes, or by {"error": ...}.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import itertools
import json
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

MEMORY_LIMIT = 4 << 30
SECONDS_TO_LIVE = 60  # in one answer; braid gives up sooner, unless it has been killed
# A header is matched in whole tags and words, so that "<think>" does not claim the "<" of "<tool_call>".
UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)

Span = tuple[int, int]
Messages = list[dict[str, Any]]


class Mark(str):
    """An empty piece of output that says where the template is. A macro or a block that is captured loses it."""

    kind: str
    message: Any

    def __str__(self) -> str:
        return self


def make_mark(kind: str, message: Any) -> Mark:
    mark = Mark()
    mark.kind, mark.message = kind, message
    return mark


def mark_node(kind: str, variable: str = "messages") -> nodes.Output:
    return nodes.Output([nodes.Filter(nodes.Const(kind), "mark", [nodes.Name(variable, "load")], [], None, None)])


class Generation(jinja2.ext.Extension):
    """{% generation %}, with which a template marks the assistant's text itself."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([mark_node("open"), *body, mark_node("close")])


def mark_loops(body: list[nodes.Node]) -> None:
    """Makes each outermost loop say which item it is at, and when it is done."""
    for at, node in reversed(list(enumerate(body))):
        if isinstance(node, nodes.If):
            for branch in (node.body, node.elif_, node.else_):
                mark_loops(branch)  # type: ignore[arg-type]
        elif isinstance(node, nodes.For) and isinstance(node.target, nodes.Name):
            node.body.insert(0, mark_node("item", node.target.name))
            body.insert(at + 1, mark_node("item"))


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


def tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@functools.cache
def compile_template(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    environment.filters.update(tojson=tojson, mark=make_mark)
    environment.globals.update(raise_exception=raise_exception, strftime_now=datetime.datetime.now().strftime)
    tree = environment.parse(source)
    mark_loops(tree.body)
    return environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]


class Rendering(NamedTuple):
    text: str
    turns: dict[int, Span]  # what was written while the template was at a message, by the message's index
    marked: list[tuple[int | None, Span]]  # each {% generation %} block, and the message that it was written at


def render(template: jinja2.Template, messages: Messages, variables: dict[str, Any], prompt: bool) -> Rendering:
    indices = {id(message): index for index, message in enumerate(messages)}
    pieces, turns = [], {}
    marked: list[tuple[int | None, Span]] = []
    length, turn_start, block_start, current = 0, 0, 0, None
    for piece in template.generate(variables, messages=messages, add_generation_prompt=prompt):
        if not isinstance(piece, Mark):
            pieces.append(piece)
            length += len(piece)
        elif piece.kind == "open":
            block_start = length
        elif piece.kind == "close":
            marked.append((current, (block_start, length)))
        else:
            if current is not None and length > turn_start:
                turns[current] = (turn_start, length)
            current, turn_start = indices.get(id(piece.message)), length
    return Rendering("".join(pieces), turns, marked)


def shared_length(header: str, text: str, start: int) -> int:
    """How much of `header` the text has at `start`."""
    return next((u.start() for u in UNIT.finditer(header) if not text.startswith(u[0], start + u.start())), len(header))


def spoken_text(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    return content if isinstance(content, str) else ""


class Conversation:
    def __init__(self, template: jinja2.Template, messages: Messages, variables: dict[str, Any]) -> None:
        self.template, self.messages, self.variables = template, messages, variables
        self.whole = self.upto(len(messages))

    def upto(self, count: int, prompt: bool = False) -> Rendering:
        return render(self.template, self.messages[:count], self.variables, prompt)

    def prompt_for(self, index: int) -> Rendering:
        """What the model is given before it writes a message."""
        if index > 0:
            return self.upto(index, prompt=True)
        # Few templates take no messages, so the header of an opening turn is the one that would follow it.
        return self.upto(1, prompt=True)

    def start_of(self, index: int) -> int | None:
        text, turn = self.whole.text, self.whole.turns.get(index)
        prompt = self.prompt_for(index)
        if index > 0 and text.startswith(prompt.text):
            return len(prompt.text)
        if turn is None:
            return None
        # The template rewrites history, for example by dropping old reasoning. The turn starts where the prompt's
        # header does, or after as much of that header as it has.
        added = len(os.path.commonprefix([prompt.text, self.upto(max(index, 1)).text]))
        after_messages = max((end for _, end in prompt.turns.values()), default=added)
        header = prompt.text[min(added, after_messages) :]
        starts = range(*turn) if index == 0 else [turn[0]]  # a preamble may be written at the first message
        start = max(starts, key=lambda at: shared_length(header, text, at))
        return min(start + shared_length(header, text, start), turn[1])

    def end_of(self, index: int) -> int | None:
        if index in self.whole.turns:
            return self.whole.turns[index][1]
        so_far = self.upto(index + 1).text
        return len(so_far) if self.whole.text.startswith(so_far) else None

    def span_of(self, index: int) -> Span:
        """From the end of the generation prompt to the end of the turn's closing mark."""
        start, end = self.start_of(index), self.end_of(index)
        if start is None or end is None or start > end:
            raise jinja2.TemplateError(
                f"braid cannot tell which text belongs to message {index + 1}. "
                "Put {% generation %} and {% endgeneration %} around the assistant's part"
            )
        turn, said = self.whole.text[start:end], spoken_text(self.messages[index]).strip()
        closing_start = turn.rfind(said) + len(said) if said and said in turn else 0
        closing, end_token = turn[closing_start:], self.variables.get("eos_token")
        if end_token and end_token in closing:
            return start, start + closing_start + closing.rindex(end_token) + len(end_token)
        return start, start + closing_start + len(closing.rstrip() or closing)

    def spans(self, learnt: list[int]) -> list[Span]:
        if not self.whole.marked:
            return [self.span_of(index) for index in learnt]
        excluded = {i for i, message in enumerate(self.messages) if message["role"] == "assistant"} - set(learnt)
        if excluded and any(index is None for index, _ in self.whole.marked):
            return [self.span_of(index) for index in learnt]
        return [span for index, span in self.whole.marked if index not in excluded]


def respell(message: dict[str, Any], arguments_as_text: bool) -> dict[str, Any]:
    message = json.loads(json.dumps(message))
    parts = message.get("content") or []
    if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):
        message["content"] = spoken_text(message)
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        arguments = function.get("arguments")
        if arguments_as_text and isinstance(arguments, dict):
            function["arguments"] = tojson(arguments)
        elif not arguments_as_text and isinstance(arguments, str):
            with contextlib.suppress(ValueError):
                function["arguments"] = json.loads(arguments or "{}")
    return message


def spellings(messages: Messages) -> Iterator[Messages]:
    """Templates differ in whether content may be null or in parts, and whether a call's arguments are JSON text."""
    yield messages
    for arguments_as_text in (False, True):
        yield [respell(message, arguments_as_text) for message in messages]


def byte_offsets(text: str, spans: list[Span]) -> list[int]:
    edges = [0, *itertools.chain.from_iterable(sorted(spans))]
    return list(itertools.accumulate(len(text[a:b].encode()) for a, b in zip(edges, edges[1:])))  # noqa: B905


def answer(settings: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    templates, tools = settings["templates"], request.get("tools")
    template = compile_template(templates["tool_use" if tools is not None and "tool_use" in templates else "default"])
    variables = {"tools": tools, "documents": None, **settings["variables"], **(request.get("variables") or {})}
    failures = []
    for messages in spellings(request["messages"]):
        try:
            if "learnt" not in request:
                return {"text": render(template, messages, variables, prompt=True).text}
            conversation = Conversation(template, messages, variables)
            text = conversation.whole.text
            return {"text": text, "spans": byte_offsets(text, conversation.spans(request["learnt"]))}
        except (TypeError, jinja2.UndefinedError) as failure:
            failures.append(failure)
    raise failures[0]


def answer_line(settings: dict[str, Any], line: bytes) -> bytes:
    try:
        return tojson(answer(settings, json.loads(line))).encode()
    except jinja2.TemplateSyntaxError as failure:
        cause = f"its line {failure.lineno} is not valid Jinja: {failure.message}"
    except Exception as failure:  # a template can fail in any way that Python can
        cause = str(failure) or type(failure).__name__
    return json.dumps({"error": cause.rstrip(".")}).encode()


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with contextlib.suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    settings = json.loads(sys.stdin.buffer.readline())
    for line in sys.stdin.buffer:
        signal.alarm(SECONDS_TO_LIVE)
        reply = answer_line(settings, line)
        signal.alarm(0)
        sys.stdout.buffer.write(reply + b"\n")
        sys.stdout.buffer.flush()


main()
