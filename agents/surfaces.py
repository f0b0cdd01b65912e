"""Where a person uses a client, by the client's own word for what started it."""

UNKNOWN = "unknown"
ORIGINATORS = {
    "terminal": "cli codex-tui codex_cli_rs",
    "script": "sdk-cli codex_exec",
    "sdk": "sdk-ts sdk-py codex_python_sdk codex_sdk_ts turnlog",
    "ide": "claude-vscode codex_vscode",
    "desktop": "claude-desktop local-agent codex_desktop codex_work_desktop",
    "ci": "claude-code-github-action",
    "mcp": "mcp",
}
_SURFACES = {name: surface for surface, names in ORIGINATORS.items() for name in names.split()}


def surface_of(originator: str) -> str:
    return _SURFACES.get(originator.lower().replace(" ", "_"), UNKNOWN)
