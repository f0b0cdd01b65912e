"""Which names say that their value is a secret, and which values only stand for one."""

import binascii
import re
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

HEAD = 256  # so much of a value is judged, which keeps the time linear
MIXED = re.compile(rb"(?=\D*\d)(?=[^A-Za-z]*[A-Za-z])\S+$")
# A name with a digit in it, such as sha256_digest or password2.
_IDENTIFIER = re.compile(
    rb"(?:[A-Za-z]*+\d{0,3}+[a-z]?_)++[A-Za-z]*\d{0,3};?$|(?i:[a-z]*(?:pass|token|secret|key)[a-z]*\d;?$)"
)


def is_random(value: bytes) -> bool:
    return bool(MIXED.match(value[:HEAD])) and not _IDENTIFIER.match(value[:HEAD])


def is_login(value: bytes) -> bool:
    """Whether it is `user:password` in base64."""
    try:
        pair = binascii.a2b_base64(value, strict_mode=True).decode()
    except ValueError:
        return False
    return ":" in pair[1:] and pair.isprintable()


def _is_no_number(value: bytes) -> bool:
    return len(value) >= 16 or not value.isdigit()


def _is_no_setting(value: bytes) -> bool:
    return not re.fullmatch(rb"\d+\.\d+|[a-z]++(?:_[a-z]++)++", value[:HEAD])


class Name(NamedTuple):
    """Names whose value is a secret: the first row that matches the lower-case name decides."""

    pattern: bytes
    kind: str
    shortest: int  # where the value is certainly a literal, as in a .env line
    shortest_random: int  # elsewhere; 0 is never
    literal: Callable[[bytes], bool] = bool  # what else a literal must be
    random: Callable[[bytes], bool] = is_random  # and any other value
    phrase: bool = False  # it may hold spaces
    capitals: bool = False  # the name must be in capitals


# PASSWORD2 and TOKEN_PROD are secrets. With any other word after it, as in TOKEN_EOF, that is less sure.
_LAST = rb"\d{0,2}(?:_(?:\d+|prod|production|staging|dev|test|local|live|old|new|admin|root))?$"
_SUFFIX = rb"\d{0,2}(?:_[a-z0-9_]{1,24})?$"
_KEY = rb"(?:api|access|secret|private|auth|account|signing|encryption|master|license|subscription)[_-]?keys?"
NAMES = (
    Name(rb"pass(?:word|wd|phrase)%s|[_.-](?:pass|pwd)%s" % (_SUFFIX, _LAST), "password", 4, 6, phrase=True),
    Name(rb"[_.-](?:pass|pwd)" + _SUFFIX, "password", 4, 6, _is_no_setting),
    # Test runners print `PASS: TestSha256`, and `Minipass` is a class.
    Name(
        rb"(?:(?<!by)(?<!com|ask|sur|sub|low)(?<!over|high)pass|_pw)" + _LAST,
        "password",
        6,
        0,
        phrase=True,
        capitals=True,
    ),
    Name(rb"client-key-data$|^tls\.key$", "private-key", 40, 40),
    Name(rb"^auth$", "credential", 8, 8, is_login, is_login),
    Name(rb"(?:^|_)_auth$", "credential", 8, 8, random=lambda value: is_login(value) or is_random(value)),
    Name(rb"authorization_?token$", "credential", 4, 12, _is_no_number),
    Name(rb"(?:^|[.-]|http_)authorization$", "credential", 10, 12, _is_no_number),
    Name(rb"secret(?:_key)?" + _LAST, "credential", 6, 12, phrase=True),
    Name(rb"(?:secret|credentials?|%s)" % _KEY + _SUFFIX, "credential", 6, 12, _is_no_number),
    Name(rb"token" + _LAST, "credential", 8, 16, _is_no_number),
    Name(
        rb"token" + _SUFFIX, "credential", 8, 16, lambda value: _is_no_number(value) and _is_no_setting(value)
    ),
    Name(rb"(?:^|[_-])(?:key|sig|signature)$", "credential", 16, 0, is_random),
)
_NAMES = [(re.compile(name.pattern), name) for name in NAMES]
# Names that are about a secret, or that hold a token which grants nothing.
_HARMLESS_NAME = re.compile(
    rb"_(?:file|path|dir|ur[il]|endpoint|id|name|type|env|var|field|header|prefix|re|regex|pattern|len"
    rb"|length|size|count|limit|usage|budget|ttl|timeout|expiry|at|arn|ref|mode|method|source|helper|command|cmd"
    rb"|prompt|label|enabled|required|hash|hasher|policy|provider|version|seconds|ms|days|details|region"
    rb"|template)s?$"
    rb"|(?:page|next|continuation|cursor|sync|cancel|cancellation|idempotency|cache|public|pub|gpg)"
    rb"[_-]?(?:token|key)$"
)

# A value that is certainly a literal can hold any character, so these three ask for a whole, exact form.
_STAND_IN = re.compile(
    rb"""(?ix)
    (?: %(?:\w+%|s|\(\w+\)s) | (?-i:[A-Z_]+_(?:KEY|TOKEN|SECRET|PASSWORD)|@[A-Z_]+@)  # variables
    | [\w-]*+(?:<[a-z][a-z\ _'-]*+\d?>|\#?\{[\w.]*+(?:[(\[][\w'".]*+[)\]])?\}|\{\{.*\}\})  # templates
    | \[[a-z\ _-]*\] | <[^<>]*\ [^<>]*> | [\w-]*+(?:\.{3,}|\*{3,})[\w-]{0,6}
    | (?:~|\.\.?)/[\w./-]* | /(?:[a-z._-]++/)++[\w.-]*  # paths
    | \\(?:033|e|x1b)\[[\d;]*m.*  # colours
    | (?:[~^]|[<>]=?)\d+(?:\.[\dx]+){1,2}(?:-[a-z]+[.\d]*)? | \d{1,3}\.\d{1,3}\.\d{1,3}  # versions
    | (?:[a-z]++[_-]){0,3}xxx[x_-]* | (?:[a-z]++[_ -])++here  # what a manual asks you to replace
    | (?:[a-z]++[_-]){0,3}(?:your|example|dummy|fake|placeholder|insert|replace)(?:[_ -][a-z]++)++
    | true|false|none|null|nil|undefined|string|required|optional|include|same-origin|change_?me|placeholder
    | example|redacted|pass(?:\W?word|wd)?|pwd|secret|token|api[_-]?key
    )[,;]?$"""
)
_ABOUT_SECRETS = rb"(?i:pass|pw|secret|token|key|cred)"
_REFERENCE = re.compile(
    rb"""(?x)
    \$[A-Z_][A-Z0-9_]*+(?:$|[\s"]|[,;)]$|[/:.-][\w$/:.-]*$|\$[A-Z_]{2})
    | \$(?=[\w:.]*%s|[a-z]+_[a-z])[A-Za-z_:.]++\d?(?:$|[\s"]|[,;)]$)
    | [\w/:.-]*+\$(?:\{\{|\{[!\#]?\w++(?:\}|[:\[%%\#/.(-].*\})
        |\((?:[\w./-]*+(?:\s|$)|[a-z_]++\)|[A-Z_]++\)|[(<"$].*\)))
    | `[a-z./][^`]*`$"""
    % _ABOUT_SECRETS
)
# A call, an index or an attribute, made of words.
_EXPRESSION = re.compile(
    rb"""(?x)
    (?:await\ |new\ )? (?:[a-z]\.)? WORD (?:(?:\??\.|::|->)\w++)*+
        (?: [(\[] (?: $ | [rbf]?["'][^"']*+["'] [,)\]]
            | (?:WORD|[a-z]|\d++)? (?:[.,=(\[].*)? [)\]] (?:[,;]?$|\ |\.WORD) ) )
    | (?:process\.env|import\.meta|os|self|this|settings|config|args|env)(?:\.\w++)++ (?:[!,;]*$|\ )
    | (?:WORD\.)++ (?=\w*%s) [A-Za-z_]++ (?:[!,;]*$|\ )
    | [rbf]{1,2}(?:"[^"]*"|'[^']*')$""".replace(
        b"WORD", rb"(?:(?:[A-Z]?[a-z]{2,}+|[A-Z]{3,}+|_|64|32|256)++)"
    )
    % _ABOUT_SECRETS
)

# In source code and prose, a likeness is enough.
_LIKE_A_STAND_IN = re.compile(
    rb"""(?ix)
    \$[a-z_][\w:/.-]*[,;)]?$ | \$[{(] | [<\[].*[>\]]$ | .*(?:\{[\w. \[\]]*\}|\$\{|\{\{|\.\.\.|\*\*\*)
    | (?:~|\.\.?)/"""
)
# A call, an index or an attribute; a name that ends an argument; a type.
_LIKE_CODE = re.compile(
    rb"[A-Za-z_][\w.:]*(?:[(\[](?:.*[()\[\]=,])?[\w.]*[,;:]?|[,)\]}]+[,;:]?|,\w+=.*)$"
    rb"|[A-Za-z_]++\d{0,3}+(?:(?:\??\.|->|::)[A-Za-z_]++\d{0,3}+[a-z_]*+)++[!;]?$|[(\[{=:]"
)
_TYPE = re.compile(
    rb"(?:[A-Z][a-z]*+\d*+)+(?:Key|KeyPair|Str|String|Bytes|Array|Buffer|Like|Type|Token|Credentials?)(?:$|[<|>])"
)


@lru_cache(1024)
def name_of(word: bytes) -> Name | None:
    lower = word.lower()
    if _HARMLESS_NAME.search(lower):
        return None
    rows = (name for pattern, name in _NAMES if pattern.search(lower))
    return next((name for name in rows if word.isupper() or not name.capitals), None)


def fits(name: Name, value: bytes, literal: bool) -> bool:
    """Whether the value is long and odd enough for a secret of that name."""
    if literal:
        return len(value) >= name.shortest and name.literal(value)
    return 0 < name.shortest_random <= len(value) and name.random(value)


def is_stand_in(value: bytes, expands: bool = True) -> bool:
    """`expands` is false where `$NAME` is no variable, as in single quotes."""
    return bool(_STAND_IN.match(value[:HEAD]) or (expands and _REFERENCE.match(value[:HEAD])))


def is_expression(value: bytes) -> bool:
    return bool(_EXPRESSION.match(value[:HEAD]))


def is_like_a_stand_in(value: bytes) -> bool:
    return bool(_STAND_IN.match(value[:HEAD]) or _LIKE_A_STAND_IN.match(value[:HEAD]))


def is_like_code(value: bytes, literal: bool) -> bool:
    return bool(_LIKE_CODE.match(value[:HEAD]) or (not literal and _TYPE.match(value[:HEAD])))
