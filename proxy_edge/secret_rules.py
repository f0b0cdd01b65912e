"""Clues to a secret, such as `password=`, and the rules that read the text at each."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import secret_names as names
from .secret_names import HEAD, MIXED, Name


class Span(NamedTuple):
    start: int
    end: int
    kind: str


PLACEHOLDER = re.compile(rb"\[REDACTED:[a-z-]{1,32}\]")

_SCHEME = rb"(?:(?i:bearer|basic|token)[ ])?"
_FIELD = re.compile(_SCHEME + rb"(.*)", re.DOTALL)
_NAME_BACKWARDS = re.compile(rb"(?:(?![nrt]\\)[\w.-])*")  # up to the n of an escaped line end
# In `"API_KEY=" + key` the quote closes a string, and opens no value.
_CLOSING_QUOTE = re.compile(rb"""\\*+["'](?:[)\],;+]*+(?:\s|\\n|$)|\.[a-z]|\+[\w.]+[+)])""")
_NAME = re.compile(rb"[\w.-]*")
# What may stand before the first word of a line.
_MARGIN = re.compile(
    rb"""(?x) (?:\xef\xbb\xbf)?
    (?: [ ]*+\d++(?:\t|\\t|\xe2\x86\x92|[:|][ ]?) )?  # a line number
    (?: [\w./@~+-]++:\d++: | (?=[\w@~+-]*+[./])[\w./@~+-]++: | (?:[\w./@~+-]+-)?\d++- )?  # grep
    (?: [+-]{1,2} | [<>][ ] | [ ] )?  # diff
    (?: [ ]*+(?:export|-)[ ] | \#[ ]? )?"""
)
_GREP_CONTEXT = re.compile(rb"(?:.*-)?\d+-")
# The rest of a line, and of one that is written inside a string.
_LINE = re.compile(rb"(?:[^\s\0]++|[ \t]++(?=[^\s\0#]))*+")
_ESCAPED_LINE = re.compile(rb"""(?:[^\s\0"'\\]++|'(?=\w)|\\++(?![nrt"'\s])|[ ]++(?=[^\s\0#"'\\]))*+""")
_BLANKS = re.compile(rb"[ \t]*")
_OPENING_QUOTE = re.compile(rb"""\\*+["']""")
_WORD = re.compile(rb"\S*")
# A line of one word that does not end as a statement, an argument or a call does.
_ONE_WORD = re.compile(rb"""[^\s\0"']++(?<![,;(){\[\]])(?:[\r\n\0]|$)""")
_AFTER_QUOTES = re.compile(rb"""[;,)\]}"'`]*+(?:[\s\0]|\\+[nr"]|$)|&&|;[a-z]+\s|,\\*"\w+\\*":""")
# What follows `NAME=value` in a shell, and not in a password of several words.
_COMMAND = re.compile(
    rb"""(?x) (?<=;)\s | \s++(?:
        [A-Za-z_]\w*= | [&|;<>\\]{1,2}(?:\s|$) | \d?>\S | [.~]{0,2}/\w | "?\$[A-Z{(@]
        | [\w./-]++(?:\s++[\w./:-]++){0,3}?\s++(?:--?[A-Za-z]|&&|\|)
        | (?:\S++\s++)?[\w/-]++\.(?:sh|py|js|ts|rb)\b
        | (?:psql|pg_\w+|mysql\w*|mongo\w*|redis-cli|sshpass|docker|podman|kubectl|helm|terraform
            |ansible\S*|aws|git|gh|curl|npm|npx|pnpm|yarn|bun|deno|node|python[\d.]*|pytest|uv|poetry|pip
            |ruby|bundle|rails|rake|php|java|mvn|gradle|dotnet|go|cargo|make|bash|sh|sudo|env|exec
            |command)(?:\s|$) )"""
)
_PAIR = re.compile(rb"""name\\*["']?: {0,8}(\\*["'])?\Z""")
_CONNECTION = re.compile(
    rb"(?i)(?<![\w.])(?:server|host|source|database|catalog|user id|uid|username|user|port)=[^;\n]*+; ?\Z"
)
_SETTING = re.compile(rb"""(?:[^\s;"'\\]|'(?=\w)|\\++(?![nrt"'\s]))++""")
# The rest of `:=`, of `=>` and of `: str =`, before a string.
_OPERATOR = re.compile(
    rb"""(?:(?<=:)(?:[ ]?[A-Za-z&][\w.\[\]<>|&'? ]{0,40}+)?=|(?<==)>)(?=[ ]{0,32}+\\*+["'])"""
)
_VALUE = re.compile(
    rb"""[ \t]{0,32}+(?:
        \\++" SCHEME ((?:[^"\\\n]|\\++(?!"))*+) \\++"
        | " SCHEME ((?:[^"\\\n]|\\.)*+) "
        | ' SCHEME ([^'\n]*+) '
        | ["']? SCHEME ((?:[^\s"'`\\]|\\++(?![nrt"'\s]))++)
    )""".replace(b"SCHEME", _SCHEME),
    re.VERBOSE,
)
_PARAMETER = re.compile(rb"[^\s\"'`\\&#;)<>]++")
_URL_PASSWORD = re.compile(
    rb"""(?x) ://(?:
        (?P<user>[^\s/:"'\\?\#]*+):
        (?P<password> [^\s/"\\]+ | (?:(?!://)[^\s@"'`\\]){1,128}+(?:@[^\s/"\\]*)? )
        | (?P<token>[\w-]{20,}+)
    )@(?=[\w\[$<{/%])"""
)
# In `host:8080/ada@mail.test` what reads as a user and a password is a host, a port and a path.
_PORT = re.compile(
    rb"""(?x) \[ | [A-Za-z]:/
    | (?:localhost|[^:@]*\.[^:@]*):\d{1,5}[/?\#,]
    | [^:]*+:(?:\d{1,5}|port|%[sd]|\$?\{[\w.]*\}|\$\w+|(?=/))
      (?:(?:[/,][\w.,:/-]*)?\?\w+=|,[\w.-]+:\d|/(?:[a-z\d._~+-]*+(?:/|$))++$|/[\w./-]*/$)"""
)
_WEB_PORT = re.compile(rb"(?:https?|wss?)://[^:]*+:\d{2,5}/")
_NETRC = re.compile(
    rb"""(?x) machine[ ]++[\w.-]++ (?: GAP (?:login|account|port)[ \t]++[^\s\\]++ ){1,3}+
    GAP password[ \t]++ (?!\\x)(?:"([^"\n]*+)"|((?:[^\s"\\]|\\(?![nr"]))++))""".replace(
        b"GAP", rb"(?:[\s\d+:-]|\\[nrt]|\xe2\x86\x92){1,48}+"
    )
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


def _margin(text: bytes, start: int) -> bytes | None:
    """The line break before a word that starts a line, as the user's file has it."""
    before = text[start - HEAD : start] if start > HEAD else b"\n" + text[:start]
    at, mark = max((before.rfind(mark), mark) for mark in (b"\n", b"\r", b"\0", b"\\n"))
    return mark if at >= 0 and _MARGIN.fullmatch(before, at + len(mark)) else None


def _assignment(text: bytes, start: int, end: int) -> Verdict:
    """NAME=value, name: value, "name": "value", --name value, ?name=value, and name: NAME, value: value."""
    start -= _end(_NAME_BACKWARDS, text[max(0, start - 64) : start][::-1], 0)
    after = _end(_NAME, text, start)
    start = found.end() if (found := _GREP_CONTEXT.match(text, start, after)) else start
    word, sign = text[start:after], text[after:end]
    if not (name := names.name_of(word)):
        return end, None
    before = text[max(0, start - 128) : start]
    if before.endswith(b"://"):  # a user name, such as x-access-token
        return end, None
    if b"value" in sign.lower():
        return _pair(name, text, end, before, sign) if word.isupper() else (end, None)
    tight = sign == b"=" and text[end : end + 1] != b" "
    margin = _margin(text, start) if tight else None
    if margin and word.isupper() and (margin != b"\\n" or not _CLOSING_QUOTE.match(text, end)):
        return _line(name, text, end, _ESCAPED_LINE if margin == b"\\n" else _LINE)
    if margin and margin != b"\\n" and name.kind == "password" and _ONE_WORD.match(text, end):
        return _line(name, text, end, _LINE)
    if tight and _CONNECTION.search(before) and (found := _SETTING.match(text, end)):
        return _literal(name, text, *found.span(), bare=True)
    if _CLOSING_QUOTE.match(text, end):
        return end, None

    parameter = _PARAMETER.match(text, end) if tight and before.endswith((b"?", b"&", b";")) else None
    if not (found := parameter or _VALUE.match(text, _end(_OPERATOR, text, end))):
        return end, None
    first, last = found.span(found.lastindex or 0)
    quoted = found.lastindex in (1, 2, 3)
    if not quoted and text[last - 1 : last] == b";":
        last -= 1
    literal = tight and bool(parameter or margin or word.isupper() or word[:2] == b"--")
    value = text[first:last]
    if not quoted and (names.is_like_code(value, literal) or value.lower() == word.lower()):
        return found.end(), None
    # JSON that a tool has put a header or line numbers on is judged as it would be without them.
    in_json = quoted and sign.lstrip(b"\\").startswith(b'":') and before.endswith(b'"')
    if (names.fits(name, value, literal) and not names.is_like_a_stand_in(value)) or (
        in_json and field(word, value)
    ):
        return last, Span(first, last, name.kind)
    return found.end(), None


def _quoted(text: bytes, start: int) -> re.Match[bytes] | None:
    found = _VALUE.match(text, start) if _OPENING_QUOTE.match(text, start) else None
    return found if found and found.lastindex in (1, 2, 3) else None


def _pair(name: Name, text: bytes, end: int, before: bytes, between: bytes) -> Verdict:
    """An environment variable of Kubernetes."""
    if not (label := _PAIR.search(before)):
        return end, None
    start = _end(_BLANKS, text, end)
    if found := _quoted(text, start):
        return _literal(name, text, *found.span(found.lastindex or 0))
    # Only YAML has a bare value on a line of its own; anywhere else it is a variable.
    rest = _LINE if b"\n" in between else _ESCAPED_LINE if b"\\n" in between else None
    return _line(name, text, start, rest) if rest and not (label[1] and b"," in between) else (end, None)


def _line(name: Name, text: bytes, start: int, rest: re.Pattern[bytes]) -> Verdict:
    """A value that runs to the end of its line, unless it is in quotes or a command follows."""
    if found := _quoted(text, start):
        first, last = found.span(found.lastindex or 0)
        if rest is _ESCAPED_LINE or _AFTER_QUOTES.match(text, found.end()):
            return _literal(name, text, first, last, expands=found.lastindex != 3)
        if names.is_stand_in(text[first:last]):  # as in "$HOME"/key
            return start, None
    start += rest is _ESCAPED_LINE and text[start : start + 1] in (b'"', b"'")
    line = text[start : _end(rest, text, start)]
    if names.is_stand_in(line.lstrip(b'"')) or names.is_expression(line):
        return start, None
    if not name.phrase and (scheme := _FIELD.match(line)):
        start, line = start + scheme.start(1), scheme[1]
    word = _end(_WORD, line, 0)
    if not name.phrase or _COMMAND.match(line, word, word + HEAD):
        line = line[:word]
    return _literal(name, text, start, start + len(line.removesuffix(b";")))


def _literal(
    name: Name, text: bytes, start: int, end: int, expands: bool = True, bare: bool = False
) -> Verdict:
    value = text[start:end]
    if names.is_stand_in(value, expands) or (bare and names.is_expression(value)):
        return start, None
    return (end, Span(start, end, name.kind)) if names.fits(name, value, True) else (start, None)


def _url(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _URL_PASSWORD.match(text, start)):
        return end, None
    if found["token"]:
        return found.end(), Span(*found.span("token"), "password") if MIXED.match(found["token"]) else None
    first, last = found.span("password")
    port = _PORT.match(text[end:last][:HEAD]) or _WEB_PORT.search(
        text, max(0, start - 5), min(last, end + HEAD)
    )
    # Base64 can read as a path, which stands for no password here.
    if port or names.is_stand_in(found["password"].lstrip(b"/")):
        return end, None
    return last, Span(first, last, "password")


def _netrc(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _NETRC.match(text, start)):
        return end, None
    first, last = found.span(found.lastindex or 0)
    secret = last - first >= 6 and not names.is_stand_in(text[first:last])
    return last, Span(first, last, "password") if secret else None


def _bearer(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _BEARER.match(text, end)):
        return end, None
    value = found[0][:HEAD]
    random = (len(value) >= 8 and MIXED.match(value)) or (len(value) >= 24 and value.isalpha())
    secret = random and not names.is_like_a_stand_in(value)
    return found.end(), Span(*found.span(), "credential") if secret else None


def _basic(text: bytes, start: int, end: int) -> Verdict:
    if not (found := _BEARER.match(text, end)):
        return end, None
    return found.end(), Span(*found.span(), "credential") if names.is_login(found[0]) else None


def _curl_user(text: bytes, start: int, end: int) -> Verdict:
    found = _IN_CURL.search(text[max(0, start - 512) : start]) and _USER.match(text, end)
    if not found or names.is_like_a_stand_in(found[1]):
        return end, None
    return found.end(), Span(*found.span(1), "password")


def _private_key(text: bytes, start: int, end: int) -> Verdict:
    found = _PEM.match(text, start)
    return (found.end(), Span(*found.span(), "private-key")) if found else (end, None)


_THEN_VALUE = rb"""(?:[\s\\"',\d+\xe2\x86\x92-]|(?<=\\)[nrtu]){1,160}+value[\\"' ]*+:"""
_ASSIGNED = rb"\d{0,2}+(?:_\w{1,24}+)?(?:[\\\"' ]*+[=:]|%s)" % _THEN_VALUE
# Clues match the text in lower case. Of two secrets that start together, the earlier row names the kind.
CLUES: tuple[tuple[re.Pattern[bytes], Rule], ...] = tuple(
    (re.compile(clue), rule)
    for clue, rule in (
        (rb"-----begin ", _private_key),
        (rb'://(?=[^\s/@]++@|[^\s/@:]*+:[^\s@"]{1,768}+@)', _url),
        (rb"p(?:ass(?:word|wd|phrase)?|wd?)" + _ASSIGNED, _assignment),
        (rb"secret" + _ASSIGNED, _assignment),
        (rb"credentials?" + _ASSIGNED, _assignment),
        (rb"k(?:ey(?<!cache_key)(?:s|-data)?|en(?<=token))" + _ASSIGNED, _assignment),
        (rb"uth(?<=auth)(?:orization)?" + _ASSIGNED, _assignment),
        (rb"sig(?:nature)?=", _assignment),
        (rb"--[a-z][a-z-]{2,32}+(?:(?<=password)|(?<=token)|(?<=secret)|(?<=key)) ", _assignment),
        (rb"machine (?=(?s:.){1,640}?password)", _netrc),
        (rb"bearer ", _bearer),
        (rb"basic ", _basic),
        (rb"-(?<![a-z0-9]-)(?:u|-user|-proxy-user)(?=[ =])", _curl_user),
    )
)


def field(key: bytes, value: bytes) -> Iterable[Span]:
    """The value of a JSON field, if its key says that it is a credential."""
    name, found = names.name_of(key), _FIELD.match(value)
    if not name or not found or not name.shortest_random or PLACEHOLDER.search(value):
        return ()
    # Prose and bare `token` fields also occur in translations, schemas and parsers.
    certain = b"token" not in key.lower() or re.search(rb"(?i)auth|access|refresh|api|bearer|session", key)
    if re.search(rb"\s", found[1]) or not names.fits(name, found[1], bool(certain)):
        return ()
    return () if names.is_like_a_stand_in(found[1]) else (Span(*found.span(1), name.kind),)
