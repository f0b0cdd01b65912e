"""The types that CXDB needs before the first append.

They are CXDB's canonical ones, in full. A server refuses a second definition of a type that differs
in any field, so those that turnlog never writes are here too.
"""

import re
from typing import Any

BUNDLE_ID = "turnlog.conversation-item.v3"  # its own, since one id cannot have two spellings
ITEM_TYPE, ITEM_VERSION = "cxdb.ConversationItem", 3

# `tag name`, then `!` if it is required, then `:type` unless it is a string. `[type]` is a list.
FIELDS = {
    "ConversationItem": """1 item_type! 2 status 3 timestamp:timestamp_ms 4 id 10 user_input:UserInput
        11 turn:AssistantTurn 12 system:SystemMessage 13 handoff:HandoffInfo 20 assistant:Assistant
        21 tool_call:ToolCall 22 tool_result:ToolResult 30 context_metadata:ContextMetadata""",
    "UserInput": "1 text! 2 files:[string]",
    "AssistantTurn": """1 text! 2 tool_calls:[ToolCallItem] 3 reasoning 4 metrics:TurnMetrics 5 agent
        6 turn_number:int64 7 max_turns:int64 8 finish_reason""",
    "ToolCallItem": """1 id! 2 name! 3 args! 4 status! 5 description 6 streaming_output
        7 streaming_output_truncated:bool 8 result:ToolCallResult 9 error:ToolCallError
        10 duration_ms:int64""",
    "ToolCallResult": "1 content! 2 content_truncated:bool 3 success!:bool 4 exit_code:int64",
    "ToolCallError": "1 code 2 message! 3 exit_code:int64",
    "TurnMetrics": """1 input_tokens!:int64 2 output_tokens!:int64 3 total_tokens!:int64
        4 cached_tokens:int64 5 reasoning_tokens:int64 6 duration_ms:int64 7 model""",
    "SystemMessage": "1 kind! 2 title 3 content!",
    "HandoffInfo": "1 from_agent! 2 to_agent! 3 tool_name 4 input 5 reason",
    "Assistant": "1 text! 2 reasoning 3 model 4 input_tokens:int64 5 output_tokens:int64 6 stop_reason",
    "ToolCall": "1 call_id! 2 name! 3 args! 4 description",
    "ToolResult": """1 call_id! 2 content! 3 is_error!:bool 4 exit_code:int64 5 streaming_output
        6 output_truncated:bool 7 duration_ms:int64""",
    "ContextMetadata": "1 client_tag 2 title 3 labels:[string] 4 custom:map 10 provenance:Provenance",
    "Provenance": """1 parent_context_id:u64 2 spawn_reason 3 root_context_id:u64 10 trace_id 11 span_id
        12 correlation_id 20 on_behalf_of 21 on_behalf_of_source 22 on_behalf_of_email 30 writer_method
        31 writer_subject 32 writer_issuer 40 service_name 41 service_version 42 service_instance_id
        43 process_pid:int64 44 process_owner 45 host_name 46 host_arch 50 client_address
        51 client_port:int64 60 env_vars:map 70 sdk_name 71 sdk_version 80 captured_at:timestamp_ms""",
}
_FIELD = re.compile(r"(\d+) (\w+)(!?):?(\[?)([a-zA-Z]\w*)?")


def bundle() -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, text in FIELDS.items():
        version = 1
        described: dict[str, Any] = {"fields": {tag: _field(*rest) for tag, *rest in _FIELD.findall(text)}}
        if f"cxdb.{name}" == ITEM_TYPE:
            version, described["renderer"] = ITEM_VERSION, {"esm_url": "builtin:ConversationRenderer"}
        types[f"cxdb.{name}"] = {"versions": {str(version): described}}
    return {"registry_version": 1, "bundle_id": BUNDLE_ID, "types": types}


def _field(name: str, required: str, listed: str, kind: str) -> dict[str, Any]:
    field, ref = {"name": name, "optional": not required}, {"ref": f"cxdb.{kind}"} if kind in FIELDS else None
    if listed:
        return field | {"type": "array", "items": ref or kind}
    return field | ({"type": "ref"} | ref if ref else {"type": kind or "string"})
