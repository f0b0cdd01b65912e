"""Other releases of turnlog, made by patching this one."""

import stat
import sys

# It takes answers for context, loses half the input tokens, and gives every item and call another id.
WRONG_PARSER = """
from turnlog.agents import calls, conversation, overview, threads
overview.PARSER_VERSION -= 1
threads.STORED_AS["assistant"] = "context"
for module in (calls, conversation):
    module.row_id = lambda *parts, right=module.row_id: right("wrong", *parts)
describe = calls.describe
def halved(*given):
    call = describe(*given)
    call.input_tokens //= 2
    return call
calls.describe = halved
"""
CRASHING_PARSER = """
from turnlog.agents.wire import anthropic
read = anthropic.read_message
anthropic.read_message = lambda message, drift: 1 / 0 if "poison" in str(message) else read(message, drift)
"""
LATER_FORMAT = """
from turnlog.topics import codec
codec.VERSION += 1
"""


def release(folder, patch):
    """A program to run in place of `turnlog`."""
    program = folder / f"turnlog-{abs(hash(patch))}"
    program.write_text(f"#!{sys.executable}\n{patch}\nfrom turnlog.cli.main import program\nprogram()\n")
    program.chmod(program.stat().st_mode | stat.S_IXUSR)
    return str(program)
