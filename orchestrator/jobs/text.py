"""Error text made fit to store, publish and group: bounded, printable and without credentials."""

import re
import traceback

_MASK = "***"
_CUT = "…"
_TRACEBACK_LIMIT = 8000
_CAUSE_LIMIT = 200
# Read past the limit, so that a credential which straddles it is still recognised.
_LOOKAHEAD = 1024

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# The first branch is for passwords with an unescaped / ? or #. Digits after the colon are a port instead.
_USERINFO = re.compile(r"""://(?:[^\s/:@"\[]*+:(?!\d++[/?#"',])[^\s"@]{0,256}+@(?:[^\s/?#"]*@)?|[^\s/?#"]*@)""")
_OPEN_USERINFO = re.compile(r"://(?:[^\s/:@]*+:(?!\d++/)[^\s@]{0,256}+|[^\s/]*+)\Z")
_PARAMETER = re.compile(
    r"""((?:[?&;#](?=[\w.%\[\]-]{0,64}?(?:key|token|secret|pass|pwd|sig|auth|credential|session|jwt|(?<=[?&])code=))
            [\w.%\[\]-]{1,80}+|\bpassword)=)[^\s&"'<>]+""",
    re.IGNORECASE | re.VERBOSE,
)
# "Basic plan required" and "Bearer token expired" are prose.
_TOKEN = re.compile(
    r"""\b((?i:bearer)[ \t]++(?!(?:token|auth|authentication|scheme|realm)\b(?![\w.~+/-]*\w))
          |(?i:basic)[ \t]++(?![A-Z]?[a-z]++(?![\w+/=])))[\w.~+/=|:%-]+""",
    re.VERBOSE,
)


# PostgreSQL quotes the whole of a refused row, and pydantic its input.
_ROW_VALUES = re.compile(r"(Failing row contains (?=\()|\binput_value=)(?:.*?(?=, input_type=)|.*)", re.DOTALL)


def clean(text: str, limit: int = 2000) -> str:
    """At most `limit` characters. The cost depends on the limit, not on the length of the text."""
    head = text[: limit + _LOOKAHEAD]
    cut = len(head) < len(text)
    head = _UNPRINTABLE.sub("\ufffd", head.replace("\r\n", "\n"))
    head = _ROW_VALUES.sub(rf"\1{_MASK}", head)
    if "://" in head:
        head = _USERINFO.sub(f"://{_MASK}@", head)
        if cut:  # The @ may lie beyond what was read.
            head = _OPEN_USERINFO.sub("://", head)
    if "=" in head:
        head = _PARAMETER.sub(rf"\1{_MASK}", head)
    head = _TOKEN.sub(rf"\1{_MASK}", head)
    if cut or len(head) > limit:
        return head[: limit - 1] + _CUT if limit > 0 else ""
    return head


def traceback_of(error: BaseException) -> str:
    """The end of the traceback. Each part is cleaned alone, so a huge message cannot push the frames out."""
    text = ""
    for part in reversed(traceback.format_exception(error)):
        text = clean(part).removesuffix("\n") + "\n" + text
        if len(text) > _TRACEBACK_LIMIT:
            return _CUT + text[1 - _TRACEBACK_LIMIT :]
    return text


_VARYING = re.compile(
    r"""(?<!\w)(?:
        (?P<kept>^[A-Z][A-Za-z0-9]*[a-z]:|(?:HTTP(?:/[\d.]+)?|[Ss]tatus(?:[ _]code)?)[ :=]+[1-5]\d\d\b
            |(?:constraint|column|relation|table)\ "[^"]*"|"[A-Za-z_]+"(?=:\ ?+[^"]))
        |(?P<id>(?=[\w.+-]*?[\d@])(?:(?P<n>-?\d++(?:[.,:]\d++)*+(?![\w@]|-\w))|\w[\w+@-]*+(?:\.[\w@-]++)*+))
        |(?P<field>"(?:(?P<prose>error|message|detail|reason|code)|[A-Za-z_]+)":\ ?)"(?P<said>(?:[^"\\]|\\.)*+)"?
        |(?P<value>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|`[^`]*+`|(?<==)\([^)]*+\)?|(?<=row\ contains\ )\(.*)
    )""",
    re.VERBOSE,
)


def cause_of(message: str) -> str:
    """What is left of a message without the parts that differ from record to record."""
    return _VARYING.sub(_placeholder, " ".join(message[: 3 * _CAUSE_LIMIT].split()))[:_CAUSE_LIMIT]


def _placeholder(match: re.Match[str]) -> str:
    if match["kept"]:
        return match[0]
    if match["prose"]:  # In a JSON body these fields hold the cause itself.
        return f'{match["field"]}"{_VARYING.sub(_placeholder, match["said"])}"'
    if match["id"]:
        return "<n>" if match["n"] else "<id>"
    return f"{match['field'] or ''}<value>"
