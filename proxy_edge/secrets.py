"""What a secret looks like, and where the secrets are in a plain text.

Two searches find them all:
- A token is known by its prefix, which is looked for only around long runs of token characters.
- Anything else is known by a clue, such as `password=`, and a rule then reads the text after it.

A clue starts with a literal, which `re` finds quickly, and it matches however often the text was
JSON-escaped. So `suspects` can tell from a raw body which few strings are worth decoding.
Every repeat is bounded, or ends at the next place where its pattern could start: time is linear.
"""

import binascii
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int
    kind: str


PLACEHOLDER = re.compile(rb"\[REDACTED:[a-z-]{1,32}\]")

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


class Name(NamedTuple):
    """Names whose value is a secret: the first row that matches the lower-case name decides."""

    pattern: re.Pattern[bytes]
    kind: str
    shortest: int  # where the value is certainly a literal, as in a .env line
    shortest_random: int  # elsewhere, where it must also mix letters and digits; 0 is never


_SUFFIX = rb"(?:_[a-z0-9_]{1,24})?$"
NAMES = (
    Name(re.compile(rb"(?:pass(?:word|wd|phrase)|[_.-]pass|[_.-]pwd)" + _SUFFIX), "password", 4, 6),
    Name(re.compile(rb"authorization_?token$"), "credential", 4, 12),
    Name(re.compile(rb"(?:^|[.-]|http_)authorization$"), "credential", 10, 12),
    Name(re.compile(rb"(?:secret|credentials?)" + _SUFFIX), "credential", 6, 12),
    Name(
        re.compile(
            rb"(?:api|access|secret|private|auth|account|signing|encryption|master|license|subscription)"
            rb"[_-]?key" + _SUFFIX
        ),
        "credential",
        6,
        12,
    ),
    Name(re.compile(rb"token" + _SUFFIX), "credential", 8, 16),
    Name(re.compile(rb"(?:^|[_-])(?:key|sig|signature)$"), "credential", 16, 0),
)
# Names that are about a secret, or that hold a token which grants nothing.
_HARMLESS_NAME = re.compile(
    rb"_(?:file|path|dir|ur[il]|endpoint|id|name|type|env|var|field|header|prefix|re|regex|pattern|len"
    rb"|length|size|count|limit|usage|budget|ttl|timeout|expiry|at|arn|ref|mode|method|source|helper|command|cmd"
    rb"|prompt|label|enabled|required|hash|policy|provider|version|seconds|ms|days|details)s?$"
    rb"|(?:page|next|continuation|cursor|sync|cancel|cancellation|idempotency|cache|public|pub|gpg)"
    rb"[_-]?(?:token|key)$"
)
# Values that stand for a secret.
_STAND_IN = re.compile(
    rb"""(?ix)
    \$[a-z_][\w:/.-]*[,;)]?$ | \$[{(] | %(?:\w+%|s|\(\w+\)s)$  # variables
    | (?-i:[A-Z_]+_(?:KEY|TOKEN|SECRET|PASSWORD))$
    | [<\[].*[>\]]$ | .*(?:\{[\w. \[\]]*\}|\$\{|\{\{|\.\.\.|\*\*\*)  # templates
    | (?:~|\.\.?)/ | /(?:[a-z._-]++/)++[\w.-]*$  # paths
    | (?:[a-z]++[_-]){0,3}xxx[x_-]*$ | (?:[a-z]++[_ -])++here$  # what a manual asks you to replace
    | (?:[a-z]++[_-]){0,3}(?:your|example|dummy|fake|placeholder|insert|replace)(?:[_ -][a-z]++)++$
    | (?:true|false|none|null|nil|undefined|string|required|optional|include|change_?me|placeholder|example
        |redacted|pass(?:word|wd)?|pwd|secret|token|api[_-]?key)$"""
)
# A call, an index or an attribute; a name that ends an argument.
_CODE = re.compile(
    rb"[A-Za-z_][\w.:]*(?:[(\[](?:.*[()\[\]=,])?[\w.]*[,;:]?|[,)\]}]+[,;:]?|,\w+=.*)$"
    rb"|[A-Za-z_]++\d{0,3}+(?:(?:\??\.|->|::)[A-Za-z_]++\d{0,3}+[a-z_]*+)++[!;]?$|[(\[{]"
)
# A name with a digit in it, such as sha256_digest or password2.
_IDENTIFIER = re.compile(
    rb"(?:[A-Za-z]*+\d{0,3}+[a-z]?_)++[A-Za-z]*\d{0,3};?$|(?i:[a-z]*(?:pass|token|secret|key)[a-z]*\d;?$)"
)
_MIXED = re.compile(rb"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])\S+$")
_SCHEME = rb"(?:(?i:bearer|basic|token)[ ])?"
_FIELD = re.compile(_SCHEME + rb"(.*)", re.DOTALL)
_NAME_BACKWARDS = re.compile(rb"(?:(?![nrt]\\)[\w.-])*")  # up to the n of an escaped line end
# In `"API_KEY=" + key` the quote closes a string, and opens no value.
_CLOSING_QUOTE = re.compile(rb"""\\*+["'](?:[)\],;+]*+(?:\s|\\n|$)|\.[a-z]|\+[\w.]+[+)])""")
_LINE_START = re.compile(rb"(?:^|\n|\\n)(?: *\d+(?:\t|\\t|\xe2\x86\x92|[:|] ?))?(?:export )?\Z")
_VALUE = re.compile(
    rb"""[ ]{0,32}+(?:
        \\++" SCHEME ((?:[^"\\\n]|\\++(?!"))*+) \\++"
        | " SCHEME ((?:[^"\\\n]|\\.)*+) "
        | ' SCHEME ([^'\n]*+) '
        | ["']? SCHEME ((?:[^\s"'`\\]|\\++(?![nrt"'\s]))++)
    )""".replace(b"SCHEME", _SCHEME),
    re.VERBOSE,
)
_PARAMETER = re.compile(rb"[^\s\"'`\\&#;)<>]++")
_URL_PASSWORD = re.compile(
    rb"://(?:[^\s/:\"'\\?#]*+:(?!\d+[?#,])([^\s/\"\\]+)|([\w-]{20,}+))@(?=[\w\[$<{])",
)
_BEARER = re.compile(rb"[\w.~+/-]*[\w~+/-]=*")
_IN_CURL = re.compile(rb"curl (?:[^\n|;&]|(?<=\\)\n|[;&](?=\w))*+\Z")
_USER = re.compile(rb"""[ =]*+\\*+["']?[^\s:"']{0,128}+:([^\s"'\\]{1,256}+)""")
_PEM = re.compile(
    rb"""(?xs) -----BEGIN[A-Z0-9 ]{1,24}PRIVATE[ ]KEY(?:[ ]BLOCK)?-----
    (?: (?:(?!-----).){0,160}? [A-Za-z0-9+/]{40,}+=* )++  # between lines: headers, line numbers, quotes
    (?: (?:(?!-----).){0,200}+ -----END[A-Z0-9 ]{1,48}-----
      | (?:\s|\\n){1,8}+[A-Za-z0-9+/=]++(?![^\n\\]) )?"""
)

# A rule reads the text at a clue. It returns how far it read, and the secret if there is one.
Verdict = tuple[int, Span | None]
Rule = Callable[[bytes, int, int], Verdict]


def _end(pattern: re.Pattern[bytes], text: bytes, start: int) -> int:
    return found.end() if (found := pattern.match(text, start)) else start


@lru_cache(1024)
def _name(name: bytes) -> Name | None:
    name = name.lower()
    return None if _HARMLESS_NAME.search(name) else next((n for n in NAMES if n.pattern.search(name)), None)


def _is_secret(name: Name, value: bytes, literal: bool) -> bool:
    head = value[:256]
    if literal and name.shortest_random:
        plausible = len(value) >= name.shortest and (name.kind == "password" or not value.isdigit())
    else:
        shortest = name.shortest if literal else name.shortest_random
        plausible = 0 < shortest <= len(value) and bool(_MIXED.match(head)) and not _IDENTIFIER.match(head)
    return plausible and not _STAND_IN.match(head)


def _assignment(text: bytes, start: int, end: int) -> Verdict:
    """NAME=value, name: value, "name": "value", --name value and ?name=value."""
    start -= _end(_NAME_BACKWARDS, text[max(0, start - 64) : start][::-1], 0)
    word = text[start : end - 1].rstrip(b"\\\"' ")
    if not (name := _name(word)) or _CLOSING_QUOTE.match(text, end):
        return end, None
    before = text[max(0, start - 24) : start]
    if before.endswith(b"://"):  # a user name, such as x-access-token
        return end, None
    tight = text[start + len(word) : end] == b"=" and text[end : end + 1] != b" "
    parameter = _PARAMETER.match(text, end) if tight and before.endswith((b"?", b"&", b";")) else None
    if not (found := parameter or _VALUE.match(text, end)):
        return end, None
    first, last = found.span(found.lastindex or 0)
    quoted = found.lastindex in (1, 2, 3)
    if not quoted and text[last - 1 : last] == b";":
        last -= 1
    literal = tight and bool(parameter or word.isupper() or word[:2] == b"--" or _LINE_START.search(before))
    value = text[first:last]
    if not quoted and (value[:1] in b"=:" or _CODE.match(value[:256]) or value.lower() == word.lower()):
        return found.end(), None
    return (last, Span(first, last, name.kind)) if _is_secret(name, value, literal) else (found.end(), None)


def _url(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _URL_PASSWORD.match(text, start)):
        return end, None
    first, last = found.span(found.lastindex or 0)
    secret = _MIXED.match(found[2]) if found[2] else not _STAND_IN.match(found[1][:256])
    return last, Span(first, last, "password") if secret else None


def _bearer(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _BEARER.match(text, end)):
        return end, None
    value = found[0][:256]
    random = (len(value) >= 8 and _MIXED.match(value)) or (len(value) >= 24 and value.isalpha())
    return found.end(), Span(*found.span(), "credential") if random and not _STAND_IN.match(value) else None


def _basic(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _BEARER.match(text, end)):
        return end, None
    try:
        pair = binascii.a2b_base64(found[0], strict_mode=True).decode()
    except ValueError:
        return found.end(), None
    return found.end(), Span(*found.span(), "credential") if ":" in pair[1:] and pair.isprintable() else None


def _curl_user(text: bytes, start: int, end: int) -> Verdict:
    found = _IN_CURL.search(text[max(0, start - 512) : start]) and _USER.match(text, end)
    if not found or _STAND_IN.match(found[1]):
        return end, None
    return found.end(), Span(*found.span(1), "password")


def _private_key(text: bytes, start: int, end: int) -> Verdict:
    found = _PEM.match(text, start)
    return (found.end(), Span(*found.span(), "private-key")) if found else (end, None)


_ASSIGNED = rb"(?:_\w{1,24}+)?[\\\"' ]*+[=:]"
# Clues match the text in lower case. Of two secrets that start together, the earlier row names the kind.
CLUES: tuple[tuple[re.Pattern[bytes], Rule], ...] = tuple(
    (re.compile(clue), rule)
    for clue, rule in (
        (rb"-----begin ", _private_key),
        (rb"://[^\s/@]++@", _url),
        (rb"p(?:ass(?:word|wd|phrase)?|wd)" + _ASSIGNED, _assignment),
        (rb"secret" + _ASSIGNED, _assignment),
        (rb"credentials?" + _ASSIGNED, _assignment),
        (rb"k(?:ey(?<!cache_key)|en(?<=token))" + _ASSIGNED, _assignment),
        (rb"zation(?<=authorization)" + _ASSIGNED, _assignment),
        (rb"sig(?:nature)?=", _assignment),
        (rb"--[a-z][a-z-]{2,32}+(?:(?<=password)|(?<=token)|(?<=secret)|(?<=key)) ", _assignment),
        (rb"bearer ", _bearer),
        (rb"basic ", _basic),
        (rb"-(?<![a-z0-9]-)(?:u|-user|-proxy-user)(?=[ =])", _curl_user),
    )
)
# An escaped ASCII character could hide a clue or a prefix.
_NEEDLESS_ESCAPE = re.compile(rb"\\(?:/|u00[2-7])")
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
            if span or read - hit.end() > 256:
                resume = read
    return spans


def field(key: bytes, value: bytes) -> Iterable[Span]:
    """The value of a JSON field, if its key says that it is a credential."""
    name, found = _name(key), _FIELD.match(value)
    if not name or not found or not name.shortest_random or PLACEHOLDER.search(value):
        return ()
    # Prose and bare `token` fields also occur in translations, schemas and parsers.
    certain = b"token" not in key.lower() or re.search(rb"(?i)auth|access|refresh|api|bearer|session", key)
    if re.search(rb"\s", found[1]) or not _is_secret(name, found[1], bool(certain)):
        return ()
    return (Span(*found.span(1), name.kind),)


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
