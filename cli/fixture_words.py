"""The allow-list of a fixture: all that can come out of a record as it went in.

A parser that learns a key, a value or a marker needs it here too, or its fixtures fold differently.
"""

import re
from typing import get_args

from ..agents import app_server, hooks, identity, surfaces, tools
from ..agents.signals import FILE_NEWS
from ..agents.transcripts import claude, codex
from ..agents.wire import PATH_ENDINGS, anthropic, injected, responses
from ..topics.records import KINDS, LOGIN_HEADER, Client, Provenance

# Keys whose value stays if it is a number.
COUNTS = frozenset(
    """index output_index content_index summary_index status max_tokens max_output_tokens exit_status gaps
    input_tokens output_tokens total_tokens prompt_tokens completion_tokens cached_tokens cache_write_tokens
    cache_read_input_tokens cache_creation_input_tokens ephemeral_1h_input_tokens ephemeral_5m_input_tokens
    thinking_tokens reasoning_tokens prompt_cache_hit_tokens web_search_requests web_fetch_requests
    cached_input_tokens cache_write_input_tokens reasoning_output_tokens exit_code duration_seconds
    duration_ms durationMs ordinal end_ordinal_exclusive subagent_history_start_ordinal num_turns depth
    forked_from_ordinal_exclusive apiBlockIndex inputTokens outputTokens totalTokens cachedInputTokens
    cacheWriteInputTokens reasoningOutputTokens exitCode emittedAtMs""".split()
)
# Keys whose value stays if it is among WORDS.
LABELS = frozenset(
    """type subtype object role status stop_reason finish_reason reason code name tool_name execution phase
    service_tier speed inference_geo method ending omitted client source program originator entrypoint
    content_item_kinds request_kind thread_source subagent_kind subagent other agent_type agentType agent_role
    subagent_type is_subagent isSubagent kind operation commandMode promptSource trigger hook_event_name
    notification_type credential purpose gitBranch permission_mode activeFlags threadSource agentRole
    content-type x-openai-subagent x-claude-code-request-class x-claude-code-agent-type
    x-stainless-retry-count""".split()
) | {LOGIN_HEADER}
TOOLS = {
    *tools.COMMON_NAMES,
    *(name for names in tools.COMMON_NAMES.values() for name in names),
    *"exec Write Skill NotebookEdit wait_agent close_agent".split(),
}
WORDS = frozenset(
    {
        *TOOLS,
        *get_args(Client),
        *FILE_NEWS,
        *anthropic.DELTAS,
        *anthropic.IGNORED,
        *anthropic.EXTRA_ITERATIONS,
        *responses.CALLS,
        *responses.RESULTS,
        *responses.SERVER_TOOLS,
        *responses.ENDINGS,
        *identity.SUBAGENT_TYPES,
        *(value for _, _, value in identity.LABELS),
        *(name for names in surfaces.ORIGINATORS.values() for name in names.split()),
        "Codex Desktop",
        *(f"response.{stage}" for stage in "create created queued in_progress done cancel".split()),
        *(
            f"response.{what}.{stage}"
            for what in """output_item content_part output_text refusal reasoning_text reasoning_summary_text
            reasoning_summary_part function_call_arguments custom_tool_call_input web_search_call""".split()
            for stage in "added delta done in_progress searching completed".split()
        ),
        *"""GET POST complete client_abort upstream_abort too_large binary undecodable usage_only hook
        app_server transcript claude edge subscription true false 0 1 2 3 application/json text/event-stream
        user assistant system developer tool function custom server message text image document file thinking
        redacted_thinking tool_use tool_result tool_reference server_tool_use web_search_tool_result
        web_fetch_tool_result mcp_tool_use mcp_tool_result code_execution_tool_result advisor_tool_result
        bash_code_execution_tool_result tool_search_tool_result ephemeral message_start message_delta
        message_stop content_block_start content_block_delta content_block_stop error end_turn max_tokens
        stop_sequence pause_turn refusal stop length tool_calls content_filter max_output_tokens
        overloaded_error rate_limit_error api_error invalid_request_error server_error rate_limit_exceeded
        input_text output_text input_image input_file image_url summary_text reasoning_text reasoning
        compaction_summary compaction_trigger additional_tools agent_message item_reference encrypted_content
        configuration_update session.update session.created session.updated keepalive codex.rate_limits
        completed failed cancelled incomplete interrupted in_progress search open_page commentary final_answer
        standard default auto manual priority flex batch fast global not_available us eu user.text unknown
        auxiliary guardian review thread_spawn collab_spawn general-purpose Explore Plan fork
        vscode""".split(),
        # Of transcripts
        *claude.HANDLERS,
        *claude.SIDE_PURPOSES.values(),
        *codex.HANDLERS,
        *codex.ANNOUNCED,
        *"""event_msg queued_command enqueue dequeue remove popAll prompt human coordinator task-notification
        compact_boundary turn_duration oauth HEAD title guardian_review tui_side_chat""".split(),
        # Of hooks and the app-server
        *hooks.MEANINGS,
        *app_server.READERS,
        *app_server.REQUESTS,
        *app_server.PLAIN,
        *app_server.OF_ROOT,
        *app_server.AT_WORK,
        *app_server.PLACEHOLDERS,
        *"""startup resume clear idle_prompt inProgress commandExecution fileChange contextCompaction
        collabAgentToolCall webSearch""".split(),
    }
)
_MODEL_WORDS = """opus sonnet haiku fable mythos astra codex mini nano pro max turbo chat latest preview
    sol luna terra auto review realtime"""
_VERSION = re.compile(r"\d{1,3}\.\d{1,3}\.\d{1,4}")
_MODEL_PART = "|".join([*_MODEL_WORDS.split(), r"\d\d?o?", r"20\d\d(\d{4})?"])
_MODEL = re.compile(rf"(claude|gpt|codex|o\d)([-.]({_MODEL_PART})){{0,6}}|<synthetic>")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?(Z|[+-]\d\d:\d\d)")
# Keys whose value stays if it has this form.
FORMS = {
    "model": _MODEL,
    **dict.fromkeys(("version", "cli_version", "cliVersion", "turnlog_version"), _VERSION),
    **dict.fromkeys(("at", "timestamp", "started_at", "first_token_at", "ended_at"), _TIME),
}
HOSTS = {"api.anthropic.com", "api.openai.com", "chatgpt.com"}
_SOURCES = (identity.THREAD, identity.AGENT_TYPE, identity.SUBAGENT_SIGNS, identity.TURN, identity.DIRECTORY)
KEYS = frozenset(
    {
        *COUNTS,
        *LABELS,
        *FORMS,
        *(name for family in PATH_ENDINGS.values() for name in (family.HISTORY, *family.FIELDS)),
        *(name for model in (Provenance, *KINDS.values()) for name in model.model_fields),
        *(name for sources in _SOURCES for _, name in sources),
        *"""id content text thinking signature data tool_use_id is_error cache_control message delta usage
        content_block partial_json iterations cache_creation output_tokens_details server_tool_use error
        detail item item_id output call_id arguments action operation summary encrypted_content recipient
        refusal image_url internal_chat_message_metadata_passthrough incomplete_details status_details
        input_tokens_details input_token_details prompt_tokens_details completion_tokens_details choices
        tool_calls tool_call_id function custom reasoning_content outcome agent_name workspaces user-agent
        x-codex-turn-metadata session_id turn_id""".split(),
        # Of transcripts
        *"""uuid parentUuid logicalParentUuid leafUuid sessionId parentSessionId agentId parentAgentId cwd
        toolUseId toolUseID sourceToolUseID requestId promptId gitBranch isSidechain isMeta isCompactSummary
        isApiErrorMessage isAbortedMidStream attachment rendered origin aiTitle customTitle compactMetadata
        payload info last_token_usage total_token_usage replacement_history forked_from_id history_base
        thread_spawn agent_path git branch repository_url base_instructions goal objective target
        review_output thread_settings thread_name rate_limits plan_type requestRef shape shapeHash parent
        call""".split(),
        # Of hooks and the app-server
        *"""agent_id tool_input tool_response params threadId parentThreadId turn turnId itemId tokenUsage
        last total willRetry in_turn in_approval steers is_interrupt was resumed forkedFromId threadName
        unknown""".split(),
    }
)
# Below these keys, and in JSON that a text holds, anything may be a user's data.
FREE = frozenset("input arguments tool_input tool_response".split())
FREE_KEYS = frozenset(
    """prompt message subagent_type agent_type skill command title agent_id task_name metadata exit_code
    duration_seconds output file_path notebook_path path""".split()
)
WRAPPED = {"x-codex-turn-metadata"}  # JSON in a string, and the client's own

TAGS = """system-reminder task-notification command-name command-message command-args local-command-caveat
    local-command-stdout local-command-stderr bash-input bash-stdout bash-stderr user-prompt-submit-hook
    session-start-hook user-memory-input ide_opened_file ide_selection fork-boilerplate skill name image cwd
    environment_context user_instructions user_shell_command user_action subagent_notification turn_aborted
    recommended_plugins hook_prompt goal_context codex_internal_context""".split()
_LINE = r"([^\n]*)"
# What parsers look for in a text. It stays, except that each group in it gets a stand-in.
MARKERS = (
    r"<image name=([^\n]*)>",
    rf"</?(?:{'|'.join(TAGS)})(?: ([^<>\n]*))?>",
    r'</?pasted_content id="([^"\n]*)">',
    r"(?<=<command-message>)mcp__",
    r" \(MCP\)",
    rf"^x-anthropic-billing-header:{_LINE}",
    rf"^(?: - Primary working directory|Working directory|CWD): {_LINE}",
    rf"The user doesn't want to proceed with this tool use\.(?:{_LINE}the user said:$)?",
    rf"(?:This is how Claude Code surfaces|IMPORTANT: After completing|Please address this message){_LINE}",
    rf"Another language model started to solve this{_LINE}",
    rf"\[Image: (?:original|source:) {_LINE}\]",
    r"The user sent (?:a new message while you were working|the following message):",
    r"\[Request interrupted by user(?: for tool use)?\]",
    r"# AGENTS\.md instructions(?: for )?",
    r"You are a (?:file search|command execution) specialist",
    r"agentId: (\w+)",
    rf"tools\.(?:{'|'.join(map(re.escape, sorted(TOOLS)))})\(",
    r"^(?:Process exited with code|Exit code:) -?\d{1,3}$",
    r"^Wall time:? \d{1,6}(?:\.\d{1,4})? seconds",
    r"^(?:Script (?:failed|terminated)|aborted|Output:|Payload:|Message Type: NEW_TASK|User prompt:)",
    r"\AWarmup\Z",
    rf"\Aa(?:{'|'.join(claude.SIDE_PURPOSES)})-",
    *map(re.escape, sorted(injected.INVENTED)),
    *map(
        re.escape,
        (
            "[SUGGESTION MODE:",
            "This is a side question from the user",
            "CRITICAL: Respond with TEXT ONLY",
            "Your task is to create a detailed summary of",
            "This session is being continued from a previous conversation",
            "Your directive: ",
            "The coordinator sent a message while you were working:",
            "Base directory for this skill: ",
            "Tool loaded.",
            "## Context Usage\n\n**Model:",
            "Stop hook feedback:",
            "[Tool call refused by user] ",
            "Output token limit hit. Resume directly",
            "Your response was cut off because it exceeded the output",
            "Caveat: The messages below were generated by the user while running local commands",
            "Note: The user's next message",
            "You are performing a CONTEXT CHECKPOINT COMPACTION",
            "Side conversation boundary.",
            "You are an agent for Claude Code",
            "You are a software architect and planning specialist",
            "You are verifying a stop condition in Claude Code",
            "apply_patch verification failed",
            "unsupported call:",
            "failed to parse function arguments",
        ),
    ),
)
