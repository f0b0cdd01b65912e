"""A month of a synthetic team's work, as raw records. The same time and seed give the same records."""

import random
from typing import NamedTuple

from .demo_clients import Claude, Codex, ImportedClaude, Thread
from .demo_machine import Machine

DAY_S = 86_400


class Task(NamedTuple):
    branch: str
    prompt: str
    path: str
    code: str
    finding: str


class Member(NamedTuple):
    team: str
    client: type[Thread]
    version: str
    model: str
    repositories: tuple[str, ...]


TASKS = {
    "billing": (
        Task(
            "fix/rounding",
            "An invoice for 3 x 19.99 comes to 59.94. Find out why.",
            "billing/invoice.py",
            "def total_cents(price, quantity):\n    return int(price * 100) * quantity",
            "As a float, 19.99 * 100 is just under 1999, and int() cuts it off. It needs rounding.",
        ),
        Task(
            "feat/refunds",
            "Refunds are sent twice when the webhook is retried. Make them idempotent.",
            "billing/refunds.py",
            "def on_webhook(event):\n    gateway.refund(event.charge, event.amount)",
            "Nothing remembers an event that was handled. Its id can serve as the idempotency key.",
        ),
    ),
    "storefront": (
        Task(
            "fix/escaping",
            "Markup in a review runs on the product page. Fix it.",
            "web/review.js",
            'box.innerHTML = review.text; // <img src=x onerror="alert(2)">',
            "The review is assigned to innerHTML. With textContent, <b>markup</b> stays text.",
        ),
        Task(
            "perf/checkout",
            "Checkout takes four seconds with a large basket. Profile it.",
            "web/basket.js",
            "for (const line of basket) line.stock = await stockOf(line.sku);",
            "It asks for the stock of one line at a time. One request can serve them all.",
        ),
        Task(
            "fix/focus",
            "The size picker cannot be reached with the keyboard.",
            "web/sizes.html",
            '<div class="size" onclick="pick(this)">M</div>',
            "The sizes are plain boxes. As radio buttons, they get focus and arrow keys.",
        ),
    ),
    "deploy-tools": (
        Task(
            "main",
            "The canary rollout never rolls back on errors. Find the cause.",
            "rollout/canary.py",
            "if errors / requests > 5:\n    roll_back()",
            "A ratio is compared with a percentage, so the limit can never be reached.",
        ),
    ),
    "warehouse": (
        Task(
            "fix/time-zones",
            "Daily revenue differs between the two reports. Reconcile them.",
            "models/revenue.sql",
            "SELECT date(paid_at), sum(amount) FROM orders GROUP BY 1",
            "One report cuts days in UTC, and the other in the shop's time zone.",
        ),
    ),
}
FOLLOW_UPS = ("Add a test for that.", "Are there other places with this fault?", "Update the changelog.")
SONNET, OPUS, HAIKU = "claude-sonnet-4-6", "claude-opus-4-6", "claude-haiku-4-5"
MEMBERS = {
    f"dev-{number:02}@example.com": member
    for number, member in enumerate(
        (
            Member("payments", Claude, "2.1.358", OPUS, ("billing", "storefront")),
            Member("payments", Claude, "2.1.358", SONNET, ("billing",)),
            Member("web", Codex, "0.177.4", "gpt-5.5", ("storefront",)),
            Member("web", Claude, "2.1.340", SONNET, ("storefront",)),
            Member("platform", Claude, "2.1.358", OPUS, ("deploy-tools", "billing")),
            Member("platform", Codex, "0.176.0", "gpt-5.4", ("deploy-tools",)),
            Member("data", Claude, "2.1.358", SONNET, ("warehouse",)),
            Member("data", ImportedClaude, "2.1.340", SONNET, ("warehouse",)),
        ),
        1,
    )
}
ADMIN = next(iter(MEMBERS))
SYSTEM = """You are a synthetic coding agent, made up for turnlog's demo.

# Tone
Be brief. Say what you changed, and why.

# Tools
Read a file before you edit it.
{}

# Safety
Ask before you delete or publish anything.
"""
SYSTEMS = [SYSTEM.format(rule) for rule in ("Run the tests at the end.", "Run the tests after each edit.")]
# The last word of each member's open session.
LIVE = (
    ("UserPromptSubmit", {}),
    ("PermissionRequest", {"tool_name": "Bash", "tool_input": {"command": "git push origin HEAD"}}),
    ("UserPromptSubmit", {}),
    ("PreCompact", {"trigger": "auto"}),
    ("Stop", {}),
)


def people_file() -> str:
    return "".join(
        f'["{user}"]\nteam = "{member.team}"\nadmin = {str(user == ADMIN).lower()}\n\n'
        for user, member in MEMBERS.items()
    )


def synthetic_team(now: float, days: int = 30, seed: int = 0) -> dict[str, list[bytes]]:
    """Each user's messages."""
    messages = {}
    for number, (user, member) in enumerate(MEMBERS.items()):
        rng = random.Random(f"{seed} {user}")
        machine = Machine(user, f"laptop-{number + 1:02}", rng)
        for ago in range(days - 1, -1, -1):
            start = now - ago * DAY_S - rng.uniform(2, 9) * 3600
            on_weekend = (start // DAY_S + 3) % 7 >= 5
            if ago < 2 or rng.random() < (0.15 if on_weekend else 0.9 - ago / 100):
                thread, task = _begin(machine, member, start, SYSTEMS[ago < days / 2])
                _work(thread, task)
                if member.client is not ImportedClaude:
                    machine.launch(thread.program, ended=True, gaps=2 * ((number, ago) == (3, 1)))
        if number < len(LIVE):
            thread, task = _begin(machine, member, now - 420 - 100 * number, SYSTEMS[1])
            _explore(thread, task) if user == ADMIN and isinstance(thread, Claude) else _fix(thread, task)
            machine.hook(thread.session, thread.client, LIVE[number][0], **LIVE[number][1])
        if number == 5:  # a model with no price, and a path that no parser knows
            thread, task = _begin(machine, member._replace(model="in-house-coder"), now - 5000, SYSTEMS[1])
            _fix(thread, task)
            machine.exchange("https://api.openai.com/v1/example", {}, {}, {}, [{"type": "example"}])
            machine.launch(thread.program, ended=True)
        messages[user] = machine.messages
    return messages


def _begin(machine: Machine, member: Member, at: float, system: str) -> tuple[Thread, Task]:
    rng = machine.rng
    task = rng.choice(TASKS[repository := rng.choice(member.repositories)])
    machine.sit_down(at, repository, task.branch, work=rng.choice(("roadmap", "roadmap", "support")))
    thread = member.client(machine, machine.new_id(), member.model, system, member.version)
    thread.used = rng.uniform(0.05, 0.93)
    if member.client is not ImportedClaude:
        machine.launch(thread.program)
    return thread, task


def _use(
    thread: Thread, text: str, tool: str, given: dict[str, str], result: str, failed: bool = False
) -> None:
    thread.result(thread.answer(text, (tool, given))[0], result, failed)


def _fix(thread: Thread, task: Task) -> None:
    thread.prompt(task.prompt)
    _use(thread, "I will start with the code.", "Read", {"file_path": task.path}, task.code)
    _mend(thread, task, task.finding)


def _mend(thread: Thread, task: Task, text: str) -> None:
    tests = {"command": f"make test ONLY={task.path.partition('/')[0]}"}
    _use(thread, text, "Edit", {"file_path": task.path}, f"{task.path} was updated.")
    if thread.machine.rng.random() < 0.3:
        _use(thread, "Running the tests.", "Bash", tests, "1 failed, 13 passed in 0.42s", failed=True)
        _use(
            thread, "One test expects the old result.", "Edit", {"file_path": "tests/cases.json"}, "Updated."
        )
    _use(thread, "Running the tests.", "Bash", tests, "14 passed in 0.31s")
    thread.answer("That is done, and all 14 tests pass.")


def _work(thread: Thread, task: Task) -> None:
    rng = thread.machine.rng
    if type(thread) is Claude and rng.random() < 0.3:
        return _explore(thread, task)
    _fix(thread, task)
    for prompt in rng.sample(FOLLOW_UPS, rng.randint(0, 2)):
        thread.machine.now += rng.choice((20, 90, 700))  # the longest outlasts the cache
        thread.system = rng.choice([thread.system] * 9 + SYSTEMS)
        thread.prompt(prompt)
        if type(thread) is Claude and thread.used > 0.8:
            thread.be_throttled()
        _mend(thread, task, "I will do that now.")
    return None


def _explore(thread: Claude, task: Task) -> None:
    """A session with everything: subagents, a skill, a rewind, a change of model and a compaction."""
    machine = thread.machine
    thread.prompt(task.prompt)
    errands = {f"Find every caller of {task.path}.": "Explore", "List the tests that cover it.": "Plan"}
    agents = [("Agent", {"subagent_type": kind, "prompt": errand}) for errand, kind in errands.items()]
    calls, start, reports = thread.answer("Two subagents will look around first.", *agents), machine.now, []
    for errand in errands:
        child, machine.now = thread.subagent(), start + machine.rng.uniform(0, 3)
        child.model = HAIKU
        child.prompt(errand)
        _use(child, "Searching.", "Grep", {"pattern": task.path}, f"{task.path}:1\ntests/cases.json:12")
        _use(child, "Reading the first match.", "Read", {"file_path": task.path}, task.code)
        child.answer(report := f"There are two: {task.path} and tests/cases.json.")
        reports.append((machine.now, report))
    machine.now = max(reports)[0]
    for call, (_, report) in zip(calls, reports, strict=True):
        thread.result(call, report)
    _mend(thread, task, task.finding)
    kept = len(thread.history)
    thread.prompt("Rewrite the whole module.")
    thread.answer("That would touch every caller. Shall I go on?")
    del thread.history[kept:]
    thread.model = SONNET if thread.model == OPUS else OPUS
    thread.prompt("Review the change instead.")
    _use(thread, "I will use the review skill.", "Skill", {"skill": "code-review"}, "Launching the skill.")
    thread.answer("The change is small and covered by a test.")
    thread.compact(f"The task: {task.prompt} The cause: {task.finding}")
    thread.prompt("Commit it.")
    _use(thread, "Committing.", "Bash", {"command": "git commit -a -F message.txt"}, "1 file changed")
    thread.answer("Committed.")
