"""The rules of agents/conversation.py, one case each. test_stories.py mixes them."""

import itertools

import pytest
from tape import MESSAGES_URL, RESPONSES_URL, Tape, fold

_numbers = itertools.count()
SUBAGENT = "You are an agent for Claude Code."
SUMMARY = "This session is being continued from a previous conversation. It was about tea."


def parts(content):
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]


def user(*content):
    return {"role": "user", "content": parts(content)}


def model(*content):
    return {"role": "assistant", "content": parts(content)}


def call(number, name="Read", **given):
    return {"type": "tool_use", "id": f"toolu_{number:020}", "name": name, "input": given}


def result(number, text="ok"):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number:020}", "content": text}


def send(tape, history, *answer, session="s", agent=None, error=False, headers=(), status=200, **body):
    """A request of Claude Code's with caching turned off. With `error`, the stream fails after `answer`."""
    start = {"id": f"msg_{next(_numbers):020}", "usage": {"input_tokens": 10}, "content": parts(answer)}
    events = [{"type": "message_start", "message": start}]
    events.append(
        {"type": "error", "error": {"message": "Overloaded"}} if error else {"type": "message_stop"}
    )
    named = {"user-agent": "claude-cli/2.1.0", "x-claude-code-session-id": session} | dict(headers)
    named |= {"x-claude-code-agent-id": agent} if agent else {}
    body = {"model": "claude-opus-4-6", "messages": history, "tools": [{"name": "Agent"}]} | body
    tape.exchange(MESSAGES_URL, body, events if status == 200 else b"{}", named, status=status)


def outline(tables, kind="main"):
    """For each thread of a kind, its items but the client's notes. A star marks a recovered one."""
    return [
        [
            "*" * item["recovered"]
            + (item["text"] if item["kind"] in ("prompt", "assistant") else item["kind"])
            for item in tables.items
            if item["thread_id"] == thread["id"] and item["kind"] != "context"
        ]
        for thread in tables.threads
        if thread["kind"] == kind
    ]


@pytest.fixture
def tape():
    return Tape()


def test_capture_that_begins_late_keeps_the_earlier_history_unbilled(tape):
    earlier = [user("one"), model("Look.", call(1)), user(result(1)), model("Found."), user("two")]
    send(tape, earlier, "Second.")
    send(tape, [*earlier, model("Second."), user("three")], "Third.")
    tables = tape.fold()
    recovered = ["*one", "*Look.", "*tool_call", "*tool_result", "*Found."]
    assert outline(tables) == [[*recovered, "two", "Second.", "three", "Third."]]
    assert len(tables.calls) == 2
    assert not any(item["model_call_id"] for item in tables.items if item["recovered"])


def test_a_gap_in_capture_is_recovered_even_if_its_text_repeats(tape):
    send(tape, [user("go")], "Done.")
    send(tape, [user("go"), model("Done."), user("go"), model("Done."), user("go")], "Done.")
    assert outline(tape.fold()) == [["go", "Done.", "*go", "*Done.", "go", "Done."]]


def test_an_earlier_launch_whose_spool_arrives_later_doubles_nothing(tape):
    send(tape, [user("one")], "First.")
    first, tape.messages = tape.messages, []
    tape.relaunch()
    send(tape, [user("one"), model("First."), user("two")], "Second.")
    assert outline(fold([tape.messages, first])) == [["*one", "First.", "two", "Second."]]


@pytest.mark.parametrize("kept", [0, 2], ids=["a sliding window", "the opening and a window"])
def test_a_program_that_drops_old_turns_doubles_nothing(tape, kept):
    history = []
    for number in range(8):
        history.append(user(f"q{number}"))
        send(tape, history[:kept] + history[kept:][-3:], f"a{number}")
        history.append(model(f"a{number}"))
    assert outline(tape.fold()) == [[f"{who}{number}" for number in range(8) for who in "qa"]]


def test_samples_of_one_prompt_each_continue_their_own_branch(tape):
    for answer in ("Red.", "Blue."):
        send(tape, [user("Pick.")], answer)
    send(tape, [user("Pick."), model("Red."), user("Why?")], "It is warm.")
    by_text = {item["text"]: item for item in tape.fold().items}
    assert by_text["Why?"]["parent_id"] == by_text["Red."]["id"]
    assert outline(tape.fold()) == [["Pick.", "Red.", "Pick.", "Blue.", "Why?", "It is warm."]]


def test_call_ids_that_repeat_in_each_answer_keep_their_own_results(tape):
    same, history = {"type": "tool_use", "id": "call_0", "name": "Read", "input": {}}, [user("go")]
    for number in range(3):
        send(tape, history, same)
        tape.relaunch()
        history += [
            model(same),
            user({"type": "tool_result", "tool_use_id": "call_0", "content": f"r{number}"}),
        ]
    send(tape, history, "Done.")
    assert tape.fold().texts("tool_result") == ["r0", "r1", "r2"]


def test_output_that_was_finished_before_an_error_is_kept_once(tape):
    send(tape, [user("one")], "Look.", error=True)
    send(tape, [user("one")], "Found.")
    send(tape, [user("one"), model("Look."), model("Found."), user("two")], "Done.")
    assert outline(tape.fold()) == [["one", "Look.", "Found.", "two", "Done."]]


@pytest.mark.parametrize(("second_turn", "typed"), [("t1", 1), ("t2", 2)])
def test_after_a_failure_the_turn_id_tells_a_retry_from_a_prompt_typed_again(tape, second_turn, typed):
    send(tape, [user("one")], status=400, headers={"x-claude-code-prompt-id": "t1"})
    send(tape, [user("one")], "Done.", headers={"x-claude-code-prompt-id": second_turn})
    assert outline(tape.fold()) == [["one"] * typed + ["Done."]]


def queued_in_result(text):
    note = f"The user sent the following message:\n{text}\n\nPlease address this message and go on."
    return result(1, f"ok\n\n<system-reminder>\n{note}\n</system-reminder>")


def test_a_queued_prompt_that_is_sent_again_and_then_dropped_is_stored_once(tape):
    start = [user("one"), model(call(1))]
    send(tape, start[:1], call(1))
    send(tape, [*start, user(queued_in_result("also B"))], "A.")
    send(tape, [*start, user(queued_in_result("also B")), model("A."), user("also B")], "B.")
    send(tape, [*start, user(result(1)), model("A."), model("B."), user("also B")], "Again.")
    assert outline(tape.fold()) == [
        ["one", "tool_call", "tool_result", "also B", "A.", "B.", "also B", "Again."]
    ]


def test_a_queued_prompt_that_is_not_sent_again_does_not_hide_a_later_one(tape):
    history = [user("one"), model(call(1)), user(queued_in_result("go"))]
    send(tape, history[:1], call(1))
    send(tape, history, call(2))
    send(tape, history := [*history, model(call(2)), user(result(2))], "Done.")
    send(tape, [*history, model("Done."), user("go")], "Gone.")
    assert tape.fold().texts("prompt") == ["one", "go", "go"]


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        (['see \n\n<pasted_content id="1">\na\nb\n</pasted_content id="1">\n\n please'], ["see a\nb please"]),
        (['\n\n<pasted_content id="1">\na\n</pasted_content id="1">\n\nwhy'], ["a\nwhy"]),
        (["<system-reminder>x</system-reminder> is in my log. Why?"], None),
        (["<system-reminder>x</system-reminder>", "hi"], ["hi"]),
        (["<command-message>tidy</command-message>", "Tidy the code.", "and hurry"], ["and hurry"]),
        (["<command-message>mcp__a__b</command-message>", "part 1", "part 2"], []),
        (["<local-command-caveat>x</local-command-caveat>", "/dig\n"], []),
        (["Output token limit hit. Resume directly, with no recap."], []),
        (
            [result(9, "The user doesn't want to proceed with this tool use. So the user said:\nuse B")],
            ["use B"],
        ),
        ([result(9, queued_in_result("quoted")["content"] + "\nmore output")], []),
    ],
)
def test_only_what_a_human_typed_is_a_prompt(tape, content, prompts):
    send(tape, [user(*content)], "Done.")
    assert tape.fold().texts("prompt") == (content if prompts is None else prompts)


def test_a_prompt_that_was_too_long_is_not_doubled_by_the_compaction(tape):
    history = [user("one"), model("First."), user("two")]
    send(tape, history[:1], "First.")
    send(tape, history, status=400)
    send(tape, [user("one", "CRITICAL: Respond with TEXT ONLY.")], "It was about tea.")
    send(tape, [user(SUMMARY), *history[1:]], "Second.")
    assert outline(tape.fold()) == [["one", "First.", "two", "summary", "Second."]]


def test_a_fork_that_is_first_to_send_a_summary_stores_it_and_copies_nothing(tape):
    send(tape, [user("one")], "First.")
    send(tape, [user("one", "CRITICAL: Respond with TEXT ONLY.")], "It was about tea.")
    send(tape, [user(SUMMARY), model("First."), user("two")], "Second.", session="fork")
    tables = tape.fold()
    assert outline(tables) == [["one", "First."], ["summary", "two", "Second."]]
    by_text = {item["text"]: item for item in tables.items}
    assert by_text[SUMMARY]["parent_id"] == by_text["First."]["id"] == tables.threads[1]["parent_item_id"]
    assert [session["forked_from"] for session in tables.sessions] == [None, "s"]


def test_a_fork_never_links_to_another_users_session(tape):
    send(tape, [user("one")], "First.", call(1))
    other = Tape("other@example.com")
    send(other, [user("one"), model("First.", call(1)), user(result(1))], "Second.", session="theirs")
    assert [session["forked_from"] for session in fold([tape.messages, other.messages]).sessions] == [
        None,
        None,
    ]


def test_results_that_name_their_agents_settle_which_twin_is_whose(tape):
    calls = [call(number, "Agent", prompt="Count.", subagent_type="Explore") for number in (1, 2)]
    send(tape, [user("go")], *calls)
    for agent in ("b", "a"):
        send(tape, [user("Count.")], f"I am {agent}.", agent=agent)
    send(tape, [user("go"), model(*calls), user(result(1, "agentId: a"), result(2, "agentId: b"))], "Done.")
    tables = tape.fold()
    started_by = {item["id"]: item["call_id"] for item in tables.items}
    subagents = [thread for thread in tables.threads if thread["kind"] == "subagent"]
    assert [started_by[thread["parent_item_id"]] for thread in subagents] == [calls[1]["id"], calls[0]["id"]]
    assert {thread["agent_type"] for thread in subagents} == {"Explore"}


def test_an_unnamed_subagent_that_failed_is_not_continued_by_its_twin(tape):
    send(tape, [user("go")], call(1, "Task", prompt="Count."), call(2, "Task", prompt="Count."))
    send(tape, [user("Count.")], status=529, tools=[{"name": "Read"}])
    send(tape, [user("Count.")], "Three.", tools=[{"name": "Read"}])
    assert outline(tape.fold(), "subagent") == [["task"], ["task", "Three."]]


def test_an_unnamed_subagent_continues_after_its_own_compaction(tape):
    send(tape, [user("go")], call(1, "Task", prompt="Count."))
    its = {"system": SUBAGENT, "tools": [{"name": "Read"}]}
    send(tape, [user("Count.")], call(2), **its)
    order = "Your task is to create a detailed summary of it all."
    send(tape, [user("Count."), model(call(2)), user(result(2), order)], "Tea.", tools=[{"name": "Read"}])
    send(tape, [user(SUMMARY)], "Three.", **its)
    tables = tape.fold()
    assert outline(tables) == [["go", "tool_call"]]
    assert outline(tables, "subagent") == [["task", "tool_call", "tool_result", "summary", "Three."]]


def test_a_skill_that_runs_apart_is_a_subagent_of_its_call(tape):
    send(tape, [user("go")], call(1, "Skill", skill="dig"))
    send(tape, [user("Base directory for this skill: /dig\n\nDig.")], "Dug.", system=SUBAGENT)
    tables = tape.fold()
    assert outline(tables, "subagent") == [["Dug."]]
    [skill] = [item for item in tables.items if item["kind"] == "tool_call"]
    assert tables.threads[1]["parent_item_id"] == skill["id"]


def test_a_stop_hooks_agent_is_a_side_request(tape):
    send(tape, [user("go")], "Done.")
    hook = {"system": "You are verifying a stop condition in Claude Code."}
    send(tape, [user("Check it.")], call(1), headers={"x-claude-code-request-class": "subagent"}, **hook)
    tables = tape.fold()
    assert (outline(tables), outline(tables, "subagent")) == ([["go", "Done."]], [])
    assert [each["purpose"] for each in tables.calls] == ["turn", "hook"]


def test_a_codex_child_that_ends_first_does_not_copy_its_parents_prompts(tape):
    def ask(thread, said, answer, **headers):
        body = {"input": [{"role": "user", "content": text} for text in said]}
        output = [{"type": "message", "role": "assistant", "content": answer}]
        tape.exchange(
            RESPONSES_URL, body, {"output": output}, {"session-id": "s", "thread-id": thread} | headers
        )

    ask("child", ["go", "Count."], "Three.", **{"x-openai-subagent": "collab_spawn"})
    ask("s", ["go"], "Started.")
    tables = tape.fold()
    assert (tables.texts("prompt"), tables.texts("task")) == (["go"], ["Count."])


def test_a_missing_base_costs_the_text_and_not_the_money(tape):
    send(tape, [user("one")], "First.")
    send(tape, [user("one"), model("First."), user("two")], "Second.")
    tables = fold([tape.messages[1:]])
    assert [each["input_tokens"] for each in tables.calls] == [10]
    assert "launch-1:0, which is missing" in tables.dead_letters[0]["cause"]


LOOKUP = {
    "type": "function_call",
    "id": f"fc_{1:020}",
    "call_id": f"call_{1:020}",
    "name": "f",
    "arguments": "",
}
FOUND = {"type": "function_call_output", "call_id": LOOKUP["call_id"], "output": "42"}
ASKED = {"role": "user", "content": "one"}


@pytest.mark.parametrize(
    ("history", "fields"),
    [
        ([ASKED, LOOKUP, FOUND], {}),
        ([ASKED, {"type": "item_reference", "id": LOOKUP["id"]}, FOUND], {}),
        ([ASKED, {"id": LOOKUP["id"]}, FOUND], {}),
        ([FOUND], {"conversation": "conv_1"}),
        ([FOUND], {"conversation": {"id": "conv_1"}}),
    ],
)
def test_a_history_that_the_provider_holds_gives_the_same_conversation(tape, history, fields):
    answer = {"type": "message", "role": "assistant", "content": "It is 42."}
    for given, output in (([ASKED], LOOKUP), (history, answer)):
        tape.exchange(RESPONSES_URL, {"input": given, **fields}, {"output": [output]})
    items = tape.fold().items
    assert [item["kind"] for item in items] == ["prompt", "tool_call", "tool_result", "assistant"]
    assert [item["parent_id"] for item in items] == [None, *(item["id"] for item in items[:-1])]


def test_interleaved_conversations_that_share_a_call_id_keep_their_own_results(tape):
    same = {"type": "tool_use", "id": "call_0", "name": "Read", "input": {}}
    for name in "XY":
        send(tape, [user(name)], same)
    for name in "XY":
        send(
            tape,
            [
                user(name),
                model(same),
                user({"type": "tool_result", "tool_use_id": "call_0", "content": name}),
            ],
        )
    assert tape.fold().texts("tool_result") == ["X", "Y"]


def test_a_response_that_is_seen_twice_is_billed_once_from_its_whole_copy(tape):
    start = {"type": "message_start", "message": {"id": f"msg_{1:020}", "usage": {"output_tokens": 1}}}
    rest = [{"type": "message_delta", "delta": {}, "usage": {"output_tokens": 9}}, {"type": "message_stop"}]
    for events in ([start], [start, *rest], [start, *rest]):
        tape.exchange(MESSAGES_URL, {"messages": [user("one")]}, events)
    tables = tape.fold()
    assert ([each["output_tokens"] for each in tables.calls], tables.texts("prompt")) == ([9], ["one"])
