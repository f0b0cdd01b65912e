"""The wire families. Each module implements `model.Family`."""

from urllib.parse import urlsplit

from . import anthropic, chat, responses
from .model import Family

PATH_ENDINGS: dict[str, Family] = {
    "/messages": anthropic,
    "/responses": responses,
    "/responses/compact": responses,
    "/realtime": responses,
    "/chat/completions": chat,
}


def family_of(url: str) -> Family | None:
    path = urlsplit(url).path.rstrip("/")
    return next((family for ending, family in PATH_ENDINGS.items() if path.endswith(ending)), None)
