"""What each row looks like as a `cxdb.ConversationItem`. No I/O and no clock.

Nothing that is often corrected later, such as a cost or a subagent's link, is in any item but the
first, which is written once.
"""

from datetime import datetime
from typing import Any, NamedTuple

from ...topics import VERSION

Row = dict[str, Any]

TEXT_LIMIT = 250_000  # characters of one field; each can take six bytes in JSON
ARGUMENTS_LIMIT = 1_000_000  # of all the tool calls in a turn
NAME_LIMIT = 1_000
CUT_MARK = "\n[cut by turnlog, which has the whole text]"
NO_TEXT = "It has no readable text."

FIELD_OF = {"assistant_turn": "turn"}
NOTES = {"summary": "Compaction", "attachment": "Attachment", "server_tool": "Tool run by the provider"}
TEXTS = ("assistant", "partial")
STATUS_OF_CALL = {"interrupted": "cancelled", "broken": "error", "failed": "error"}
INPUTS = ("input_tokens", "cache_read_tokens", "cache_write_5m_tokens", "cache_write_1h_tokens")
SPAWN_REASONS = {"main": "fork", "subagent": "sub_agent"}
PLACE = ("client", "client_version", "host", "directory", "repository", "branch", "forked_from")


class Draft(NamedTuple):
    """An item that lacks only its id."""

    record_id: str  # its evidence
    data: Row


class Parent(NamedTuple):
    context_id: int
    root_id: int


def cut(text: str, limit: int = TEXT_LIMIT) -> str:
    return text if len(text) <= limit else text[:limit] + CUT_MARK


def start(session: Row, thread: Row, record_id: str, parent: Parent | None, bare: bool = False) -> Draft:
    """With `bare`, it has no free text that a server could refuse."""
    user, client, is_main = session["user_id"], session["client"] or "unknown", thread["kind"] == "main"
    labels = {
        "session": session["id"],
        "user": user,
        "repository": session["repository"],
        "client": client,
        "thread": thread["kind"],
    }
    facts = {"session": session["id"], "thread": thread["id"]}
    title = session["title"] if is_main else f"{thread['agent_type'] or 'Subagent'}: {session['title'] or ''}"
    if not bare:
        facts |= {name: session[name] for name in PLACE} | {"agent_type": thread["agent_type"]}
        facts |= {f"label.{name}": value for name, value in session["labels"].items()}
    facts = {name: cut(value, NAME_LIMIT) for name, value in facts.items() if value}
    provenance = {
        "correlation_id": session["id"],
        "on_behalf_of": user,
        "service_name": "turnlog",
        "service_version": VERSION,
        "host_name": facts.get("host"),
        "captured_at": _unix_ms(thread["started_at"]),
    }
    if parent:
        provenance |= {"parent_context_id": parent.context_id, "root_context_id": parent.root_id}
        provenance["spawn_reason"] = SPAWN_REASONS[thread["kind"]]
    metadata = {
        "client_tag": f"turnlog/{client}",
        "title": cut(title.rstrip(": "), NAME_LIMIT) if title and not bare else None,
        "labels": ["turnlog", *(f"{name}:{value}" for name, value in labels.items() if value)],
        "custom": facts,
        "provenance": _known(provenance),
    }
    lines = "\n".join(f"{name}: {value}" for name, value in facts.items())
    heading = "Session started" if is_main else "Subagent started"
    draft = _system(record_id, thread["started_at"], "info", heading, lines)
    return Draft(record_id, draft.data | {"context_metadata": _known(metadata)})


def end(launch: Row) -> Draft:
    status = launch["exit_status"]
    text = "The launch ended." if status is None else f"The launch ended with exit status {status}."
    return _system(launch["id"], launch["ended_at"], "error" if status else "info", "Session ended", text)


def failure(call: Row) -> Draft:
    kind = "rate_limit" if call["http_status"] == 429 else "error"
    title = f"Request {call['status']}" + f" (HTTP {call['http_status']})" * (call["http_status"] >= 300)
    text = call["error"] or "The response did not come to its end."
    return _system(call["record_id"], call["started_at"], kind, title, text)


def rewind(item: Row) -> Draft:
    text = "The conversation went back to an earlier point, and continues from there."
    return _system(item["record_id"], item["at"], "rewind", "Rewind", text)


def stand_in(refused: Draft) -> Draft:
    text = "CXDB refused the item that belongs here. `turnlog dead` lists it."
    notice = _system(refused.record_id, None, "warning", "Item left out", text)
    return Draft(refused.record_id, notice.data | {"timestamp": refused.data.get("timestamp")})


def withdrawal() -> Draft:
    return _system("none", None, "warning", "Withdrawn", "turnlog no longer holds this conversation.")


def heard(item: Row) -> list[Draft]:
    """For an item that is no part of an assistant's turn. Context that a client injects is left out."""
    record_id, at, kind, text = item["record_id"], item["at"], item["kind"], item["text"]
    if kind in ("prompt", "task"):
        return [_draft(record_id, at, "user_input", {"text": cut(text)})]
    if kind == "tool_result":
        result = {
            "call_id": cut(item["call_id"] or "", NAME_LIMIT),
            "content": cut(text),
            "is_error": bool(item["is_error"]),
            "output_truncated": len(text) > TEXT_LIMIT or None,
            "duration_ms": item["duration_ms"],
        }
        return [_draft(record_id, at, "tool_result", result)]
    return [_system(record_id, at, "info", NOTES[kind], text or NO_TEXT)] if kind in NOTES else []


def answered(written: list[Row], call: Row | None) -> list[Draft]:
    """For one response: a turn for each text in it. The last has the tokens, so that they count once."""
    parts: list[list[Row]] = [[]]
    for item in written:
        if item["kind"] in TEXTS and any(each["kind"] in (*TEXTS, "tool_call") for each in parts[-1]):
            parts.append([])
        parts[-1].append(item)
    notes = [draft for item in written for draft in heard(item)]
    return [*notes, *(_turn(part, call if part is parts[-1] else None) for part in parts)]


def _turn(part: list[Row], call: Row | None) -> Draft:
    def joined(*kinds: str) -> str:
        return cut("\n\n".join(item["text"] for item in part if item["kind"] in kinds and item["text"]))

    asked = [item for item in part if item["kind"] == "tool_call"]
    tool_calls = [
        {
            "id": cut(item["call_id"] or "", NAME_LIMIT),
            "name": cut(item["name"] or "", NAME_LIMIT),
            "args": cut(item["text"], min(TEXT_LIMIT, ARGUMENTS_LIMIT // len(asked))),
            "status": "complete",  # its result is a later turn: merging it in would rewrite this one
        }
        for item in asked
    ]
    turn: Row = {"text": joined(*TEXTS), "reasoning": joined("reasoning") or None, "tool_calls": tool_calls}
    status = "cancelled" if any(item["kind"] == "partial" for item in part) else "complete"
    if call:
        turn |= {"metrics": _metrics(call), "finish_reason": call["stop_reason"]}
        status = STATUS_OF_CALL.get(call["status"], status)
    source = part[0] if part or not call else {"record_id": call["record_id"], "at": call["started_at"]}
    return _draft(source["record_id"], source["at"], "assistant_turn", turn, status)


def _metrics(call: Row) -> Row:
    """The input includes what was cached, since CXDB's renderer shows no other count of it."""
    read = sum(call[name] for name in INPUTS)
    return _known(
        {
            "input_tokens": read,
            "output_tokens": call["output_tokens"],
            "total_tokens": read + call["output_tokens"],
            "cached_tokens": call["cache_read_tokens"],
            "reasoning_tokens": call["reasoning_tokens"],
            "duration_ms": call["duration_ms"],
            "model": call["model"],
        }
    )


def _system(record_id: str, at: datetime | None, kind: str, title: str, text: str) -> Draft:
    return _draft(record_id, at, "system", {"kind": kind, "title": title, "content": cut(text)})


def _draft(record_id: str, at: datetime | None, item_type: str, body: Row, status: str = "complete") -> Draft:
    data = {"item_type": item_type, "status": status, "timestamp": at and _unix_ms(at)}
    return Draft(record_id, _known(data) | {FIELD_OF.get(item_type, item_type): _known(body)})


def _known(fields: Row) -> Row:
    return {name: value for name, value in fields.items() if value is not None}


def _unix_ms(at: datetime) -> int:
    return round(at.timestamp() * 1000)
