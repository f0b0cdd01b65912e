"""Puts a story on the wire as each client does, with the ways in which it rewrites its history."""

import json
from itertools import groupby

from tape import MESSAGES_URL, RESPONSES_URL


def reminder(text):
    return f"<system-reminder>\n{text}\n</system-reminder>"


class ClaudeCode:
    """With `named` off it is an old build: no ids in headers, and less of the history survives."""

    def __init__(self, tape, rng, named=True, hints=False):
        self.tape, self.rng, self.named, self.hints = tape, rng, named, hints
        self.lacks = {"guardian"} | (set() if named else {"inheriting subagent"})
        self.max_depth = 2 if named else 1
        self.replays_partial_text, self.invents_answers = named, True
        self.old_layout, self.streams, self.dropped = not named, True, set()
        self.answered_calls = []

    def can_compact(self, thread):
        return self.named or not thread.parent

    def relaunch(self):
        self.tape.relaunch()
        if not self.named:  # it reloads only one of several parallel calls
            self.dropped |= {self.rng.choice(calls) for calls in self.answered_calls if len(calls) > 1}
            self.answered_calls = []

    def switch_model(self):
        self.old_layout = not self.named or not self.old_layout

    def part(self, entry):
        def text(words):
            return {"type": "text", "text": words}

        match entry.kind:
            case "prompt" if entry.steered:
                queued = f"The user sent a new message while you were working:\n{entry.text}\n\n"
                return "user", text(queued + "This is how Claude Code surfaces such messages.")
            case "task" if entry.opens:
                return "user", text(
                    f"<fork-boilerplate>Go.</fork-boilerplate>\n\nYour directive: {entry.text}"
                )
            case "prompt" | "task":
                return "user", text(entry.text + "\n" * self.rng.randint(0, 1) * self.old_layout)
            case "summary":
                return "user", text(
                    f"This session is being continued from a previous conversation {entry.text}"
                )
            case "note" if entry.text == "interrupt":
                return "user", text("[Request interrupted by user]")
            case "note":
                return (
                    ("user", text(reminder(entry.text))) if self.old_layout else ("system", text(entry.text))
                )
            case "tool_result":
                content = (
                    entry.text + "\n\n" + reminder("Be brief.") if self.old_layout else [text(entry.text)]
                )
                return "user", {"type": "tool_result", "tool_use_id": entry.call_id, "content": content}
            case "reasoning":
                return "assistant", {"type": "thinking", "thinking": entry.text, "signature": entry.id}
            case "tool_call":
                name, given = (
                    ("Agent", {"prompt": entry.text}) if entry.text else ("Read", {"old": self.old_layout})
                )
                return "assistant", {"type": "tool_use", "id": entry.call_id, "name": name, "input": given}
        return "assistant", text(entry.text or "No response requested.")

    def send(self, thread, history, response, order=None, **facts):
        replayed = [e for e in history if e.call_id not in self.dropped]
        replayed = [e for e in replayed if not (e.kind == "reasoning" and self.old_layout)]
        parts = [self.part(entry) for entry in replayed] + [("user", {"type": "text", "text": order})] * bool(
            order
        )
        messages = [
            {"role": role, "content": [part for _, part in same]}
            for role, same in groupby(parts, lambda p: p[0])
        ]
        messages[-2 if order and len(messages) > 1 else -1]["content"][-1]["cache_control"] = {
            "type": "ephemeral"
        }
        body = {
            "model": "claude-haiku-4-5" if self.old_layout else "claude-opus-4-6",
            "messages": messages,
            "system": "You are an agent for Claude Code." if thread.parent else "You help with code.",
            "tools": [{"name": "Read"}] + [{"name": "Agent"}] * (thread.depth < self.max_depth),
            "metadata": {"user_id": f"user_1_account__session_{thread.session}"},
        }
        headers = {"user-agent": "claude-cli/2.1.0 (external, cli)"}
        if self.named:
            headers["x-claude-code-session-id"] = thread.session
            for name, agent in (("agent-id", thread), ("parent-agent-id", thread.parent)):
                if agent and agent.parent:
                    headers[f"x-claude-code-{name}"] = agent.id
        if self.hints and not order:
            headers["x-claude-code-request-class"] = "subagent" if thread.parent else "main"
            headers["x-claude-code-prompt-id"] = thread.turn
        self.tape.exchange(MESSAGES_URL, body, response, headers, **facts)

    def events(self, blocks, bill, finished=True):
        yield {"type": "message_start", "message": {"id": bill[0], "usage": {"input_tokens": bill[1]}}}
        for index, block in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from [{"type": "content_block_stop", "index": index}] * finished
        yield from [{"type": "message_stop"}] * finished

    def answered(self, thread, asked, written, bill):
        blocks = [self.part(entry)[1] for entry in written]
        whole = {"type": "message", "id": bill[0], "content": blocks, "usage": {"input_tokens": bill[1]}}
        self.send(thread, asked, list(self.events(blocks, bill)) if self.streams else whole)
        self.streams = True
        if asked[-1].kind == "tool_result":
            last = max(entry.reply for entry in asked)
            self.answered_calls.append(
                [e.call_id for e in asked if e.kind == "tool_call" and e.reply == last]
            )

    def failed(self, thread, how, bill):
        error = {"type": "error", "error": {"message": "Overloaded"}}
        if how == "refused":
            return self.send(thread, thread.history, error, status=529)
        events = list(self.events([{"type": "text", "text": "Done"}], bill(), finished=False))
        self.streams = how != "error"
        ending = "complete" if how == "error" else "upstream_abort"
        return self.send(thread, thread.history, events + [error] * (how == "error"), ending=ending)

    def interrupted(self, thread, cut, bill):
        # The edge has seen more of the text than the client.
        blocks = [{"type": "text", "text": entry.text + " more"} for entry in cut]
        events = list(self.events(blocks, bill(), finished=False)) if bill else []
        self.send(thread, thread.history, events, ending="client_abort")

    def ask_aside(self, thread, history, order, bill):
        self.send(thread, history, list(self.events([{"type": "text", "text": "Done."}], bill)), order)

    def side_request(self, thread, bill):
        self.ask_aside(thread, thread.history, "[SUGGESTION MODE: guess the next prompt]", bill)

    def compact(self, thread, summary, bill):
        history, last = thread.history, max(entry.reply for entry in thread.history)
        keeps = (
            self.named and last and all(e.kind in ("tool_result", "note") or e.reply for e in history[-1:])
        )
        start = next(i for i, entry in enumerate(history) if entry.reply == last) if keeps else len(history)
        self.ask_aside(thread, history[:start], "CRITICAL: Respond with TEXT ONLY.", bill)
        return [summary, *history[start:]]


class Codex:
    """With `ids` off it is an old build, whose items have none."""

    max_depth, replays_partial_text, invents_answers = 2, False, False

    def __init__(self, tape, rng, ids=True, socket=False):
        self.tape, self.rng, self.ids, self.socket = tape, rng, ids, socket
        self.lacks = {"withdrawn prompt"} | (set() if ids else {"inheriting subagent"})
        self.model = "gpt-5.5"
        self.chains = {}  # by thread: the last response, and the history that it stands for

    def can_compact(self, thread):
        return True

    def relaunch(self):
        self.tape.relaunch()
        self.chains.clear()

    def switch_model(self):
        self.model = "gpt-5.4" if self.model == "gpt-5.5" else "gpt-5.5"
        self.chains.clear()

    def item(self, entry, thread):
        def message(role, text):
            return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

        match entry.kind:
            case "task" if entry.opens:
                parts = [{"text": "Message Type: NEW_TASK\nPayload:\n"}, {"encrypted_content": entry.text}]
                return {"type": "agent_message", "recipient": f"/root/{thread.id}", "content": parts}
            case "prompt" | "task":
                return message("user", entry.text)
            case "note" if entry.text == "interrupt":
                return message("user", "<turn_aborted>Stopped.</turn_aborted>")
            case "note":
                return message("developer", entry.text)
            case "summary":
                return {"type": "compaction", "encrypted_content": entry.text}
            case "reasoning":
                return {"type": "reasoning", "summary": [{"text": entry.text}], "encrypted_content": entry.id}
            case "tool_call":
                name, given = "spawn_agent" if entry.text else "shell", json.dumps({"message": entry.text})
                return {"type": "function_call", "call_id": entry.call_id, "name": name, "arguments": given}
            case "tool_result":
                return {"type": "function_call_output", "call_id": entry.call_id, "output": entry.text}
        return message("assistant", entry.text)

    def send(self, thread, history, response, extra=(), turn=(), **facts):
        previous, known = self.chains.pop(thread, (None, []))
        if not self.socket or history[: len(known)] != known:
            previous, known = None, []
        items = [self.item(e, thread) | ({"id": e.id} if self.ids else {}) for e in history[len(known) :]]
        turn = {"thread_id": thread.id, "turn_id": thread.turn, "agent_name": f"/root/{thread.id}"} | dict(
            turn
        )
        if thread.parent:
            kind = "thread_spawn" if thread.started_by else "guardian"
            turn |= {"parent_thread_id": thread.parent.id, "subagent_kind": kind}
        body = {
            "type": "response.create",
            "model": self.model,
            "instructions": "You help with code.",
            "previous_response_id": previous,
            "input": [*items, *extra],
            "client_metadata": {"x-codex-turn-metadata": json.dumps(turn)},
        }
        headers = {"user-agent": "codex_exec/0.1.0", "session-id": thread.session}
        socket = thread.id if self.socket else None
        self.tape.exchange(RESPONSES_URL, body, response, headers, socket=socket, **facts)

    def events(self, items, bill):
        done = [{"type": "response.output_item.done", "item": item} for item in items]
        return [
            *done,
            {"type": "response.completed", "response": {"id": bill[0], "usage": {"input_tokens": bill[1]}}},
        ]

    def answered(self, thread, asked, written, bill):
        self.send(thread, asked, self.events([self.item(e, thread) | {"id": e.id} for e in written], bill))
        self.chains[thread] = bill[0], asked + written

    def failed(self, thread, how, bill):
        started = {"type": "response.output_text.delta", "item_id": "m", "delta": "Done"}
        failure = {"type": "response.failed", "response": {"error": {"message": "Try again"}}}
        if how == "cut":
            return self.send(thread, thread.history, [started], ending="upstream_abort")
        return self.send(thread, thread.history, [failure] if how == "error" else [{"type": "error"}])

    def interrupted(self, thread, cut, bill):
        deltas = [
            {"type": "response.output_text.delta", "item_id": "m", "delta": entry.text} for entry in cut
        ]
        self.send(thread, thread.history, deltas, ending="client_abort")

    def side_request(self, thread, bill):
        self.chains.pop(thread, None)
        self.send(thread, [], self.events([], bill), turn={"request_kind": "prewarm"})
        self.chains[thread] = bill[0], []

    def compact(self, thread, summary, bill):
        answer = self.events([self.item(summary, thread)], bill)
        self.send(thread, thread.history, answer, extra=[{"type": "compaction_trigger"}])
        return [*(entry for entry in thread.history if entry.kind in ("prompt", "task")), summary]
