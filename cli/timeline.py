"""One session as text: each call's cost after its output; subagents and results under their tool calls."""

from collections.abc import Iterator
from datetime import tzinfo

from ..sinks.queries import Row
from .output import money, plural, shortened
from .reports import caveats, local

LABELS = {
    "prompt": "user",
    "assistant": "assistant",
    "partial": "cut off",
    "tool_call": "tool",
    "server_tool": "tool",
    "tool_result": "result",
    "side_prompt": "user",
    "side_answer": "answer",
}
WHOLE = {"prompt", "assistant", "partial", "side_prompt"}  # the rest is shortened to a line
MARGIN = 11
WIDTH = 100


class Timeline:
    def __init__(self, session: Row, full: bool, zone: tzinfo) -> None:
        """`session` is from `queries.timeline`."""
        self._session, self._full, self._zone = session, full, zone

    def lines(self) -> Iterator[str]:
        session = self._session
        client = " ".join(filter(None, (session["client"], session["client_version"])))
        place = " on ".join(filter(None, (session["repository"] or session["directory"], session["branch"])))
        yield f"Session {session['id']}" + (
            f", a fork of {session['forked_from']}" * bool(session["forked_from"])
        )
        yield "  ".join(
            filter(
                None,
                (
                    f"{local(session['started_at'], self._zone)} {self._zone}",
                    session["user_id"],
                    client,
                    place,
                ),
            )
        )
        prompts = (" ".join(item["text"].split()) for item in session["items"] if item["kind"] == "prompt")
        if session["title"] and not any(text.startswith(session["title"]) for text in prompts):
            yield f"Title: {session['title']}"
        for thread in session["lanes"]:
            yield from self._thread(thread)
        yield from (self._call(call) for call in session["loose_calls"])  # their requests could not be read
        yield ""
        cost = money(session["cost_usd"]) + "+" * session["lower_bound"]
        yield f"Total {cost} for {plural(len(session['calls']), 'call')}"
        yield from caveats(session)

    def _thread(self, thread: Row) -> Iterator[str]:
        if thread["kind"] == "side":
            yield ""
        if thread["kind"] != "main":
            yield f"-- {thread['kind']}: {thread['agent_type'] or 'unnamed'}"
        for step in thread["steps"]:
            if step["item"]["kind"] == "prompt":
                yield ""
            if step["branch"]:
                yield "-- branches from an earlier point"
            if step["compaction"]:
                yield "-- compacted: a summary replaces what came before"
            yield from self._step(step)
        yield from map(self._call, thread["calls"])

    def _step(self, step: Row) -> Iterator[str]:
        result = step["result"]
        # Such a call read the result, and wrote nothing.
        later = [call for call in step["calls"] if result and call["last_input_id"] == result["id"]]
        yield from self._item(step["item"])
        yield from (self._call(call) for call in step["calls"] if call not in later)
        for child in step["lanes"]:
            yield from (" " * MARGIN + "| " + line for line in self._thread(child))
        yield from self._item(result) if result else ()
        yield from map(self._call, later)

    def _item(self, item: Row) -> Iterator[str]:
        kind, text = item["kind"], item["text"].strip()
        if not self._full and (kind == "context" or (kind == "reasoning" and not text)):
            return
        if kind in ("tool_call", "server_tool"):
            text = f"{item['name']} {text}"
        if not (self._full or kind in WHOLE):
            text = shortened(text, WIDTH)
        label = ("failed" if item["is_error"] else LABELS.get(kind, kind)) + "*" * item["recovered"]
        for line in text.replace("\r\n", "\n").split("\n"):
            yield label.ljust(MARGIN - 1) + " " + line
            label = ""

    def _call(self, call: Row) -> str:
        cached = call["cache_read_tokens"]
        read = call["input_tokens"] + cached + call["cache_write_5m_tokens"] + call["cache_write_1h_tokens"]
        facts = (
            f"unpriced: {call['price_note']}" if call["cost_usd"] is None else money(call["cost_usd"]),
            call["subscription"] and "notional",
            call["model"],
            call["usage"] and f"{read:,} in ({cached:,} cached), {call['output_tokens']:,} out",
            call["purpose"] == "compaction" and "compaction",
            call["status"] != "completed" and call["status"],
            call["error"] and shortened(call["error"], 60),
            self._full and (call["response_id"] or call["id"]),
        )
        return " " * MARGIN + f"[{', '.join(fact for fact in facts if fact)}]"
