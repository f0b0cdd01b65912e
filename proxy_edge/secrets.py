"""What a secret looks like, and where the secrets are in a plain text.

Two searches find them all:
- A token is known by its prefix, which is looked for only around long runs of token characters.
- Anything else is known by a clue, such as `password=`, and a rule in `secret_rules` reads on.

A clue starts with a literal, which `re` finds quickly, and it matches however often the text was
JSON-escaped. So `suspects` can tell from a raw body which few strings are worth decoding.
Every repeat is bounded, or ends at the next place where its pattern could start: time is linear.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from .secret_names import HEAD
from .secret_rules import CLUES, Span

# Kind, prefix, rest. Each has a run of at least 20 token characters within 8 bytes of its start.
TOKENS = (
    ("anthropic-key", rb"sk-ant-", rb"[\w-]{20,}"),
    ("openrouter-key", rb"sk-or-", rb"v\d-[\w-]{20,}"),
    ("openai-key", rb"sk-", rb"(?:(?:proj|svcacct|admin|None)-[\w-]{20,}|[A-Za-z0-9]{32,})"),
    ("xai-key", rb"xai-", rb"[A-Za-z0-9]{32,}"),
    ("groq-key", rb"gsk_", rb"[A-Za-z0-9]{32,}"),
    ("perplexity-key", rb"pplx-", rb"[A-Za-z0-9]{32,}"),
    ("huggingface-token", rb"hf_", rb"[A-Za-z0-9]{34,}"),
    ("aws-key", rb"A[KS]IA", rb"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("aws-key", rb"ABSK", rb"[A-Za-z0-9+/]{100,180}+=*(?![A-Za-z0-9+/])"),
    ("aws-key", rb"bedrock-api-key-", rb"[A-Za-z0-9+/]{40,}=*"),
    ("google-key", rb"AIza", rb"[\w-]{35}(?![\w-])"),
    ("google-token", rb"ya29\.", rb"(?:c\.)?[\w-]{20,}"),
    ("google-token", rb"GOCSPX-", rb"[\w-]{24,}"),
    ("digitalocean-token", rb"do[opr]_v1_", rb"[a-f0-9]{64,}"),
    ("vault-token", rb"hv[sb]\.", rb"[\w-]{24,}"),
    ("github-token", rb"gh[oprsu]_", rb"[A-Za-z0-9]{30,}"),
    ("github-token", rb"github_pat_", rb"\w{30,}"),
    ("gitlab-token", rb"gl(?:pat|ptt|rt|dt|cbt|oas)-", rb"[\w-]{20,}(?:\.\w\w\.\w{9,})?"),
    ("atlassian-token", rb"AT(?:ATT3|CTT3|BB)", rb"[\w=-]{28,}"),
    ("npm-token", rb"npm_", rb"[A-Za-z0-9]{36,}"),
    ("pypi-token", rb"pypi-AgE", rb"[\w-]{40,}"),
    ("docker-token", rb"dckr_[po]at_", rb"[\w-]{20,}"),
    ("slack-token", rb"x(?:ox[abeprs]|app)-", rb"\d[\w-]{18,}"),
    ("stripe-key", rb"sk_(?:live|test)_|rk_(?:live|test)_|whsec_", rb"[A-Za-z0-9]{20,}"),
    ("turnlog-invitation", rb"turnlog-invitation-", rb"\d\.[\w-]{20,}"),
    ("sendgrid-key", rb"SG\.", rb"[\w-]{22}\.[\w-]{40,}"),
    ("private-key", rb"AGE-SECRET-KEY-1", rb"[A-Z0-9]{50,}"),
    ("jwt", rb"eyJ", rb"(?<![_-]eyJ)[\w-]{17,}+\.eyJ[\w-]{4,}+\.[\w-]{10,}"),
)
_PREFIX = re.compile(b"|".join(prefix for _, prefix, _ in TOKENS))
# A token starts a word. An escape, as in `\n`, `%3D` or a colour code, ends the word before it.
_TOKEN = re.compile(
    rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrtbf])|(?<=%%[0-9A-Fa-f]{2})|(?<=\\u[0-9A-Fa-f]{4})|(?<=[0-9\[]m))"
    rb"(?:%s)" % b"|".join(b"((?:%s)%s)" % (prefix, rest) for _, prefix, rest in TOKENS)
)
_SHAPE = bytes(ord("a" if re.match(rb"[\w+/-]", bytes([byte])) else " ") for byte in range(256))
_RUN = b"a" * 20
# From this length, a text that is all base64 is an image, a signature or encrypted content.
_OPAQUE = 200
_DATA_URL = re.compile(rb"data:[\w/+.-]{1,64};base64,")


# A terminal's control sequence, such as a colour code, also as JSON writes it.
_CSI = re.compile(rb"(?:\x1b|\\u001b)\[(?!REDACTED:)[0-?]{0,64}+[@-~]")

# An escaped ASCII character or a colour code could hide a clue or a prefix.
_NEEDLESS_ESCAPE = re.compile(rb"\\(?:/|u00(?:[2-7]|1b))")
_VALUE_OPENS = re.compile(rb'\s{0,32}"')


def suspects(raw: bytes) -> list[int]:
    """Positions in JSON text, in order: a string that holds none of them holds no secret."""
    found: list[int] = []
    stretches, start = [], 0
    for first, last in _runs(raw):
        if last - first >= _OPAQUE:
            # Decoding the string costs less than searching an image for clues.
            found.append(first)
            stretches.append((start, first))
            start = last
        elif _PREFIX.search(raw, max(0, first - 8), last):
            found.append(first)
    for first, last in (*stretches, (start, len(raw))):
        lower = raw[first:last].lower()
        found += (first + hit.start() for hit in _NEEDLESS_ESCAPE.finditer(lower))
        for clue, _ in CLUES:
            for hit in clue.finditer(lower):
                found.append(first + hit.start())
                if value := _VALUE_OPENS.match(lower, hit.end()):
                    found.append(first + value.end())
    return sorted(found)


def scan(text: bytes) -> list[Span]:
    """The secrets in a text. They may overlap."""
    if _is_opaque(text):
        token = _token(text, 0)
        return [token] if token and token.end == len(text) else []
    if b"\x1b[" not in text and b"\\u001b[" not in text:
        return _scan(text)
    # A colour code can end the word before a token, or sit inside a name or a secret.
    return [*_tokens(_CSI.sub(lambda code: b" " * len(code[0]), text)), *_scan_without_codes(text)]


def _scan_without_codes(text: bytes) -> Iterator[Span]:
    places, removed = [], [0]
    for code in _CSI.finditer(text):
        places.append(code.start() - removed[-1])
        removed.append(removed[-1] + len(code[0]))
    for start, end, kind in _scan(_CSI.sub(b"", text)):
        yield Span(
            start + removed[bisect_right(places, start)], end + removed[bisect_left(places, end)], kind
        )


def _scan(text: bytes) -> list[Span]:
    spans = list(_tokens(text))
    lower = text.lower()
    for clue, rule in CLUES:
        resume = 0
        for hit in clue.finditer(lower):
            if hit.start() < resume:
                continue
            read, span = rule(text, *hit.span())
            # The colon of a placeholder can pass for the one before a password.
            if span and b"[REDACTED:" not in text[max(0, span.start - 10) : span.end]:
                spans.append(span)
            # To read a long value again from each clue inside it would take quadratic time.
            if span or read - hit.end() > HEAD:
                resume = read
    return spans


def _runs(text: bytes) -> Iterator[tuple[int, int]]:
    shape, end = text.translate(_SHAPE) + b" ", 0
    while (start := shape.find(_RUN, end)) >= 0:
        end = shape.find(b" ", start)
        yield start, end


def _is_opaque(text: bytes) -> bool:
    if len(text) < _OPAQUE:
        return False
    start = header.end() if (header := _DATA_URL.match(text)) else 0
    return b" " not in text[start : start + 64] and b" " not in text[start:].rstrip(b"=").translate(_SHAPE)


def _token(text: bytes, at: int) -> Span | None:
    found = _TOKEN.match(text, at)
    return Span(*found.span(), TOKENS[(found.lastindex or 0) - 1][0]) if found else None


def _tokens(text: bytes) -> Iterator[Span]:
    done = 0
    for first, last in _runs(text):
        done = max(done, first - 8)
        while prefix := _PREFIX.search(text, done, last):
            if token := _token(text, prefix.start()):
                yield token
            done = token.end if token else prefix.start() + 1
