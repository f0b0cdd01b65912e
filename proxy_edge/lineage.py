"""Recognises a private session's text when it comes back under another session id.

`left` gives the marks of a private exchange, and `carried` those that a request may have inherited.
A mark must be rare: one that every session has would make them all usage-only. So text that the
client injects is passed over, and a short text counts only together with the text before it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..topics.jsontext import as_object, dig, objects
from .plain import Json, Plain

UNIQUE_ID = 16  # characters; shorter ids, such as `call_0`, repeat
RARE_LINE = 40
RARE_ANSWER = 200

ID_FIELDS = ("id", "call_id", "tool_use_id", "tool_call_id", "signature", "encrypted_content")
KIN_HEADERS = ("thread-id", "x-codex-parent-thread-id")
KIN_FIELDS = ("thread_id", "parent_thread_id", "forked_from_thread_id")
# Arguments of a tool call that become the first prompt of another session.
HANDED_ON = ("prompt", "message", "task", "plan")
INJECTED = re.compile(
    r"<(system-reminder|environment_context|user_instructions|recommended_plugins|skill|turn_aborted"
    r"|(local-)?command-\w+)>|# AGENTS\.md instructions|\[Request interrupted by user"
)
SUMMARY = re.compile(r"This session is being continued from|Another language model started to solve")
# Claude Code keeps only the inside of a summary's tags.
SUMMARY_TAGS = re.compile(r"\A.*</analysis>|</?summary>", re.DOTALL)


def carried(plain: Plain) -> Iterator[str]:
    kin = [*map(plain.asked.get, KIN_HEADERS), *map(plain.turn.get, KIN_FIELDS)]
    kin += [plain.seen.socket, plain.fields.get("previous_response_id")]
    yield from (name for name in kin if isinstance(name, str))
    yield from carried_in(_history(plain))


def carried_in(history: list[Json]) -> Iterator[str]:
    for message in history:
        yield from _ids(message)
    texts, asked = _texts(history), ""
    for index, (role, text) in enumerate(texts):
        if role == "assistant":
            yield from _answer(asked, text)
            continue
        asked, shortest = text, 1 if SUMMARY.match(text) else RARE_LINE
        yield from (f"line {line}" for line in _lines(text) if len(line) >= shortest)
        if index < len(texts) - 1:  # the last one is new, and is the same in each of a client's probes
            yield _prompt(texts, index)


def left(plain: Plain) -> Iterator[str]:
    own = (plain.seen.socket, plain.asked.get("thread-id"), plain.turn.get("thread_id"))
    yield from (name for name in own if isinstance(name, str) and len(name) >= UNIQUE_ID)
    history = _history(plain)
    for message in history[-1:]:  # the results of tools that were called earlier
        yield from _ids(message)
    ids, answers, arguments = _written(plain)
    yield from ids
    texts = _texts(history)
    prompts = [index for index, (role, _) in enumerate(texts) if role == "user"]
    yield from _output(texts[prompts[-1]][1] if prompts else "", answers, arguments)
    if prompts and not (plain.seen.ending == "complete" and (answers or arguments)):
        yield _prompt(texts, prompts[-1])  # no answer stands for it in a fork


def left_in(history: list[Json]) -> Iterator[str]:
    """The same for part of a private transcript."""
    asked = ""
    for message in history:
        yield from _ids(message)
        said = [text for _, text in _texts([message])]
        if message.get("role") == "user":
            asked = said[-1] if said else asked
            yield from _output("", [text for text in said if SUMMARY.match(text)], [])
        else:
            calls = objects([message]) + objects(message.get("content"))
            yield from _output(asked, said, [call.get("arguments") or call.get("input") for call in calls])


def _output(asked: str, answers: list[str], arguments: list[Any]) -> Iterator[str]:
    for answer in answers:
        yield from _answer(asked, answer)
    handed_on = (as_object(each).get(name) for each in arguments for name in HANDED_ON)
    for text in (*answers, *(each for each in handed_on if isinstance(each, str))):
        if longest := max(_lines(SUMMARY_TAGS.sub("\n", text)), key=len, default=""):
            yield f"line {longest}"


def has_prompt(plain: Plain) -> bool:
    return any(role == "user" for role, _ in _texts(_history(plain)))


def _answer(asked: str, answer: str) -> Iterator[str]:
    yield f"answer {asked[-RARE_ANSWER:]} {answer}"
    if len(answer) >= RARE_ANSWER:
        yield f"answer {answer}"


def _prompt(texts: list[tuple[str, str]], index: int) -> str:
    return f"prompt {texts[index - 1][1] if index else ''} {texts[index][1]}"


def _lines(text: str) -> Iterator[str]:
    return map(str.strip, text.splitlines())


def _history(plain: Plain) -> list[Json]:
    history = plain.fields.get("messages") or plain.fields.get("input")
    return [{"role": "user", "content": history}] if isinstance(history, str) else objects(history)


def _ids(message: Json) -> Iterator[str]:
    for holder in (message, *objects(message.get("content")), *objects(message.get("tool_calls"))):
        for name in ID_FIELDS:
            if isinstance(value := holder.get(name), str) and len(value) >= UNIQUE_ID:
                yield value


def _texts(history: list[Json]) -> list[tuple[str, str]]:
    """What the user and the model said, with its role."""
    return [
        (role, text)
        for message in history
        if (role := message.get("role")) in ("user", "assistant")
        for text in _said(message)
        if not INJECTED.match(text)
    ]


def _said(message: Json) -> list[str]:
    content = message.get("content")
    texts = [content] if isinstance(content, str) else [part.get("text") for part in objects(content)]
    return [bare for text in texts if isinstance(text, str) and (bare := text.strip())]


def _written(plain: Plain) -> tuple[list[str], list[str], list[Any]]:
    """The ids, texts and tool arguments of a response, in any wire family."""
    ids: list[str] = []
    answers: list[str] = []
    arguments: list[Any] = []
    streamed: dict[tuple[str, str], list[str]] = defaultdict(list)

    def extend(kind: str, place: object, piece: object) -> None:
        if isinstance(piece, str):
            streamed[kind, str(place)].append(piece)

    for event in plain.events():
        whole, delta = as_object(event.get("response") or event), as_object(event.get("delta"))
        block, choices = event.get("content_block"), objects(event.get("choices"))
        items = objects([whole, event.get("item"), block, delta, *(each.get("message") for each in choices)])
        for item in items + objects(whole.get("output")):
            ids += _ids(item)
            if item.get("role", "assistant") == "assistant":
                answers += _said(item)
            calls = [call.get("function") for call in objects(item.get("tool_calls"))]
            for call in objects([item, *calls]) + objects(item.get("content")):
                arguments += filter(None, (call.get("arguments"), call.get("input")))
        extend("text", event.get("index"), dig(block, "text") or delta.get("text") or delta.get("content"))
        extend("arguments", event.get("index"), delta.get("partial_json"))
        for choice in choices:
            delta = as_object(choice.get("delta"))
            ids += _ids(delta)
            extend("text", choice.get("index"), delta.get("content"))
            for call in objects(delta.get("tool_calls")):
                extend("arguments", call.get("index"), dig(call, "function", "arguments"))
    for (kind, _), pieces in streamed.items():
        if text := "".join(pieces).strip():
            (answers if kind == "text" else arguments).append(text)
    return ids, answers, arguments
