"""One session as text: each turn once, each call's cost after its output, subagents under their calls."""

from collections import defaultdict
from collections.abc import Iterator

from ..sinks.queries import Row
from .output import money, plural, shortened
from .reports import caveats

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
    def __init__(self, session: Row, calls: list[Row], full: bool) -> None:
        self._session, self._full = session, full
        self._items: dict[str, list[Row]] = defaultdict(list)  # by thread
        self._calls: dict[str | None, list[Row]] = defaultdict(list)  # by the item that they come after
        self._started: dict[str | None, list[Row]] = defaultdict(list)  # subagents, by their call
        last_output = {}
        for item in session["items"]:
            self._items[item["thread_id"]].append(item)
            last_output[item["model_call_id"]] = item["id"]
        threads = {item["id"]: item["thread_id"] for item in session["items"]}
        for call in calls:
            after = last_output.get(call["id"]) or call["last_input_id"]
            self._calls[
                after if after and threads.get(after) == call["thread_id"] else call["thread_id"]
            ].append(call)
        for thread in session["threads"]:
            nested = thread["kind"] == "subagent" and thread["parent_item_id"] in threads
            self._started[thread["parent_item_id"] if nested else None].append(thread)

    def lines(self) -> Iterator[str]:
        session = self._session
        client = " ".join(filter(None, (session["client"], session["client_version"])))
        place = " on ".join(filter(None, (session["repository"] or session["directory"], session["branch"])))
        yield f"Session {session['id']}" + (
            f", a fork of {session['forked_from']}" * bool(session["forked_from"])
        )
        yield "  ".join(
            filter(None, (f"{session['started_at']:%Y-%m-%d %H:%M} UTC", session["user_id"], client, place))
        )
        prompts = (" ".join(item["text"].split()) for item in session["items"] if item["kind"] == "prompt")
        if session["title"] and not any(text.startswith(session["title"]) for text in prompts):
            yield f"Title: {session['title']}"
        for thread in sorted(self._started[None], key=lambda thread: thread["kind"]):
            yield from self._thread(thread)
        yield from (self._call(call) for call in self._calls[None])  # their requests could not be read
        yield ""
        yield f"Total {money(session['cost_usd'])} for {plural(session['calls'], 'call')}"
        yield from caveats(session)

    def _thread(self, thread: Row) -> Iterator[str]:
        if thread["kind"] == "side":
            yield ""
        if thread["kind"] != "main":
            yield f"-- {thread['kind']}: {thread['agent_type'] or 'unnamed'}"
        positions, last_prompt = {}, 0
        for item in self._items[thread["id"]]:
            positions[item["id"]] = item["position"]
            if item["kind"] == "prompt":
                yield ""
                if positions.get(item["parent_id"], 0) < last_prompt:
                    yield "-- branches from an earlier point"
                last_prompt = item["position"]
            yield from self._item(item)
            yield from map(self._call, self._calls[item["id"]])
            for child in self._started[item["id"]]:
                yield from (" " * MARGIN + "| " + line for line in self._thread(child))
        yield from map(self._call, self._calls[thread["id"]])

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
