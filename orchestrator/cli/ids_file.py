"""Reads the ids given to `--ids-file`. A wrong guess would run a job on the wrong records, so doubt is an error."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from orchestrator.errors import InvalidInput, suggest

_HEAD = 50  # How many rows are looked at to find the layout.
_AS_JSON = "If it really is an id, give the ids as a JSON array of strings."


def read_ids(data: bytes, *, key: Sequence[str], column: str | None = None) -> list[Any]:
    """The ids in the file's order: ints if all are canonical integers, else strings; lists for a composite key.

    `column` is a header or a position from 1. For a composite key it lists one for each part, with commas.
    """
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _refuse(line, "this is not UTF-8 text. Save it as UTF-8, or from a spreadsheet as CSV UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise _refuse(text.count("\n", 0, text.index("\0")) + 1, "it has a NUL character. Save it as UTF-8 text.")
    names = list(key) or ["id"]
    if column is not None:
        chosen = [name.strip() for name in column.split(",")] if len(names) > 1 else [column.strip()]
        if len(chosen) != len(names):
            raise InvalidInput(
                f"The key is ({', '.join(names)}), so --ids-column needs {len(names)} names, with commas."
            )
        names = chosen
    read = _from_json if re.match(r'\s*(\[|\{\s*["}])', text) else _from_table
    columns = read(text, names, column is not None)
    if not columns[0]:
        raise InvalidInput("The ids file has no ids. Give one on each line, a CSV column or a JSON array.")
    return columns[0] if len(columns) == 1 else list(map(list, zip(*columns, strict=True)))


def _refuse(line: int, problem: str) -> InvalidInput:
    return InvalidInput(f"The ids file, line {line}: {problem}")


def _shown(cells: Sequence[str]) -> str:
    return ", ".join(repr(cell[:40]) for cell in cells[:12]) + (", …" if len(cells) > 12 else "")


def _squeezed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def _positions(cells: Sequence[str], names: Sequence[str]) -> list[list[int]]:
    """For each name, the cells that match it. An exact match beats a loose one."""
    return [
        [at for at, cell in enumerate(cells) if cell == name]
        or [at for at, cell in enumerate(cells) if _squeezed(cell) == _squeezed(name)]
        for name in names
    ]


def _no_column(cells: Sequence[str], names: Sequence[str]) -> str:
    missing = next((name for name, found in zip(names, _positions(cells, names), strict=True) if not found), names[0])
    return f"no column is named {missing!r} among {_shown(cells)}.{suggest(missing, cells)} Choose with --ids-column."


_INTEGERS = re.compile(r"(?:(?:-?[1-9][0-9]{0,99}+|0)\n)*+")


def _as_integers(values: list[str]) -> list[int] | None:
    # One match over all the values costs a fraction of one match each.
    joined = "\n".join(values) + "\n"
    return list(map(int, values)) if _INTEGERS.fullmatch(joined) and joined.count("\n") == len(values) else None


def _from_json(text: str, names: list[str], chosen: bool) -> list[list[Any]]:
    items = _json_items(text, names)
    if items and isinstance(items[0], dict):
        fields = list(items[0])
        found = _positions(fields, names)
        if all(len(places) == 1 for places in found):
            fields = [fields[places[0]] for places in found]
        elif chosen or len(fields) != 1 or len(names) != 1:
            raise InvalidInput(f"The ids file, item 1: {_no_column(fields, names)}")
        columns = [[item.get(name) if isinstance(item, dict) else None for item in items] for name in fields]
    elif len(names) > 1 or (items and isinstance(items[0], list)):
        for number, item in enumerate(items, 1):
            if not isinstance(item, list) or len(item) != len(names):
                raise InvalidInput(f"The ids file, item {number}: it needs a value for each of {_shown(names)}, only.")
        columns = [[item[at] for item in items] for at in range(len(names))]
    else:
        columns = [items]
    return [_json_column(values, name) for values, name in zip(columns, names, strict=True)]


def _json_items(text: str, names: list[str]) -> list[Any]:
    lines = text.strip().split("\n", 2)[:2]
    one_per_line = len(lines) > 1 and bool(re.fullmatch(r"[\[{].*[\]}]\s*", lines[0]))
    try:
        if one_per_line:
            # As one array, with every line where it was, so that an error's position holds.
            body = text.lstrip()
            items = re.sub(r"\n(?=[ \t]*[\[{])", ",\n", body)
            return list(json.loads(f"{text[: len(text) - len(body)]}[{items}]"))
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise _refuse(error.lineno, f"this is not valid JSON: {error.msg} at column {error.colno}.") from None
    except ValueError, RecursionError:
        raise InvalidInput("The ids file has JSON that is nested too deeply, or a number that is too long.") from None
    if isinstance(document, list):
        return document
    wrappers = {"ids", _squeezed(names[0]), _squeezed(names[0]) + "s"}
    lists = [value for name, value in document.items() if isinstance(value, list) and _squeezed(name) in wrappers]
    if len(lists) == 1:
        return lists[0]
    return [document] if document else []


def _json_column(values: list[Any], name: str) -> list[Any]:
    kinds = set(map(type, values))
    if kinds <= {int}:
        return values
    if not kinds <= {int, str} or "" in values:
        number, value = next((n, v) for n, v in enumerate(values, 1) if type(v) not in (int, str) or v == "")
        shown = "missing" if value is None else json.dumps(value)[:60]
        raise InvalidInput(f"The ids file, item {number}: {name!r} is {shown}. An id is a whole number or a string.")
    strings = list(map(str, values))
    return _as_integers(strings) or strings


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Sheet:
    """Text split by one delimiter."""

    def __init__(self, text: str, delimiter: str) -> None:
        self.delimiter = delimiter
        # The strict reader notices a quote that is never closed, but it also refuses padding around quotes.
        padding = " " if delimiter == "\t" else " \t"
        if any(f'"{space}' in text or f'{space}"' in text for space in padding):
            text = re.sub(rf'"[{padding}]+(?=[{delimiter}\n]|\Z)|(?<![^{delimiter}\n])[{padding}]+"', '"', text)
        self.text = text

    def rows(self, after: int = 0) -> Iterator[_Row]:
        """The rows that are not empty, without their trailing empty cells."""
        reader = csv.reader(io.StringIO(self.text), delimiter=self.delimiter, strict=True)
        line = 0
        try:
            for raw in reader:
                start, line = line + 1, reader.line_num
                cells = [cell.strip() for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                if cells and start > after:
                    yield _Row(start, cells)
        except csv.Error as error:
            raise _refuse(line + 1, f"the row cannot be read ({error}). Check its quotes.") from None

    def column(self, at: int, width: int, start: int) -> list[str]:
        """One cell of each row from line `start`. No row may lack it or be wider than `width`."""
        body = self.text.split("\n", start - 1)[-1]
        if width == 1 and self.delimiter not in body and '"' not in body:
            return list(filter(None, map(str.strip, body.split("\n"))))
        values = []
        try:
            for raw in csv.reader(io.StringIO(body), delimiter=self.delimiter, strict=True):
                size = len(raw)
                if size > at and (value := raw[at].strip()) and (size <= width or not "".join(raw[width:]).strip()):
                    values.append(value)
                elif "".join(raw).strip():
                    break
            else:
                return values
        except csv.Error:
            pass  # Reading again by rows finds the line.
        line, cells = next(itertools.islice(self.rows(start - 1), len(values), None))
        if len(cells) > width:
            raise _refuse(
                line,
                f"it has {len(cells)} cells ({_shown(cells)}), not {width}. "
                f"Give one id on each line, and put quotes around a value that contains {self.delimiter!r}.",
            )
        raise _refuse(line, f"column {at + 1} has no id. Fill it in or delete the row.")


def _from_table(text: str, names: list[str], chosen: bool) -> list[list[Any]]:
    if declared := re.match(r'"?sep=([,;|\t])"?[,;\t ]*(?=\n|\Z)', text, re.IGNORECASE):
        sheet = _Sheet(text[declared.end() :], declared[1])
    else:
        sheet = _Sheet(text, _delimiter(text, names))
    head = list(itertools.islice(sheet.rows(), _HEAD))
    if not head:
        return [[]]

    header = next((row for row in head if _header(row.cells[:1000], names, chosen)), None)
    if header:
        places, body = _header(header.cells[:1000], names, chosen), head[head.index(header) + 1 :]
        if any(len(found) > 1 for found in places):
            raise _refuse(header.line, f"two of {_shown(header.cells)} match the key. Rename one of them.")
        if not body:
            return [[]]
        columns, width = [found[0] for found in places], len(header.cells)
        for title in head[: head.index(header)]:
            if len(title.cells) == width and not _is_title(title, body, columns[0]):
                problem = f"this looks like a header, but line {title.line} above it looks like an id. Delete one."
                raise _refuse(header.line, f"{problem} {_AS_JSON}")
    elif len(head) == 1 and len(names) == 1 and not chosen:
        if re.fullmatch(r"\d++(?: ++\d++)++", head[0].cells[0]):
            raise _refuse(head[0].line, f"this may be one id or several ids. Separate them with commas. {_AS_JSON}")
        return [_typed([cell for cell in head[0].cells if cell], lambda _: head[0].line)]
    else:
        body, width = head, max(len(row.cells) for row in head)
        columns = _without_header(head, names, chosen)

    def line_of(index: int) -> int:
        return next(itertools.islice(sheet.rows(body[0].line - 1), index, None)).line

    heading = header.cells if header else [None] * width
    return [_typed(sheet.column(at, width, body[0].line), line_of, heading[at]) for at in columns]


def _delimiter(text: str, names: list[str]) -> str:
    unquoted = re.sub(r'"[^"]*"', lambda match: re.sub(r'[",;|\t\n]', " ", match[0]), text[:50_000])
    lines = [line for line in unquoted.split("\n") if line.strip()][:_HEAD]
    # A bar is common inside ids, so only a header can make it the delimiter.
    for line, delimiter in itertools.product(lines, "\t;,|"):
        if delimiter in line.strip() and all(_positions(line.split(delimiter), names)):
            return delimiter
    counts = {delimiter: sum(delimiter in line.strip() for line in lines) for delimiter in "\t;,"}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else ","


def _header(cells: list[str], names: list[str], chosen: bool) -> list[list[int]]:
    """Where each name is, if the row is the header."""
    if chosen and all(name.isdecimal() for name in names):
        return []
    found = _positions(cells, names)
    if all(found):
        return found
    # Not `ID`, which is also Indonesia and Idaho.
    plain = cells[0] == "id" or _squeezed(cells[0]) in ("ids", _squeezed(names[0]) + "s")
    return [[0]] if plain and len(names) == len(cells) == 1 and not chosen else []


_HEADING = re.compile(r"(?i:(?:.*[\s_.-])?(?:ids?|uuid|key|code|name|username|number|email|sku))|.*[a-z]I[Dd]s?")
_TRAITS: tuple[Callable[[str], object], ...] = (
    re.compile(r"\d").search,
    re.compile(r"[\d\W]+").fullmatch,
    re.compile(r"\S+").fullmatch,
    re.compile("@").search,
    str.isupper,
    lambda cell: not _HEADING.fullmatch(cell),
)


def _stands_out(cell: str, others: Sequence[str]) -> bool:
    """Whether the cell lacks something that all the others have."""
    if re.search(r"\d", cell) and not re.search(r"\s|[^\W\d]{3}", cell):
        return False
    return bool(others) and any(not trait(cell) and all(map(trait, others)) for trait in _TRAITS)


def _cells(rows: Sequence[_Row], at: int) -> list[str]:
    return [row.cells[at] for row in rows if at < len(row.cells) and row.cells[at]]


def _is_title(row: _Row, body: Sequence[_Row], at: int) -> bool:
    return not row.cells[at] or _stands_out(row.cells[at], _cells(body, at))


def _without_header(head: list[_Row], names: list[str], chosen: bool) -> list[int]:
    width = max(len(row.cells) for row in head)
    widest = next(row for row in head if len(row.cells) == width)
    filled = [at for at in range(width) if _cells(head, at)]
    if chosen and all(name.isdecimal() and len(name) < 6 and 1 <= int(name) <= width for name in names):
        columns = [int(name) - 1 for name in names]
    elif chosen or len(filled) > len(names):
        raise _refuse(widest.line, f"{_no_column(widest.cells, names)} It takes a header, or a position from 1.")
    elif len(filled) < len(names):
        raise _refuse(widest.line, f"the key is {_shown(names)}, so each row needs {len(names)} columns.")
    else:
        columns = filled
    for at in columns:
        cells = _cells(head, at)
        # Past the first two, since a title and a header may both be there.
        if cells and (_stands_out(cells[0], cells[1:]) or (len(cells) > 4 and _stands_out(cells[0], cells[2:]))):
            raise _refuse(
                head[0].line,
                f"{cells[0][:60]!r} may be a header, a title or an id. Name the header with --ids-column, "
                f"or delete the line. {_AS_JSON}",
            )
    return columns


# Each is matched after a newline in the joined values.
_DAMAGED = re.compile(r"\n(?:(?P<rounded>-?\d(?:[.,]\d+[Ee]|E(?=\+))\+?\d+)|#N/A|#[A-Z/0]+[!?]|#{3,}|NULL|NaN)(?=\n)")
_FORMATTED = (
    r"-?(?!(?:\d+\.){3}\d+\n)"  # Not an IP address.
    r"(?:\d{1,3}(?:[ ,.'\u2019\u00a0\u202f]\d{3})+(?:[.,]0+)?|\d+[.,]0+)\n"
)
_NUMBERS = re.compile(rf"(?:-?\d++\n)*+(?P<formatted>{_FORMATTED})(?:-?\d++\n|{_FORMATTED})*+")
_WRAPPED = re.compile(r"""="(.+)"|'(.+)'|[\u201c\u2018](.+)[\u201d\u2019]""")


def _typed(values: list[str], line_of: Callable[[int], int], heading: str | None = None) -> list[Any]:
    if integers := _as_integers(values):
        return integers
    joined = "\n" + "\n".join(values) + "\n"

    def refuse(index: int, problem: str) -> InvalidInput:
        return _refuse(line_of(index), f"{values[index][:60]!r} {problem} {_AS_JSON}")

    if joined.count("\n") != len(values) + 1:
        raise refuse(next(at for at, value in enumerate(values) if "\n" in value), "spans lines. Check its quotes.")
    if found := _DAMAGED.search(joined):
        problem = (
            "is a number that a spreadsheet has rounded. Export the ids again, in a column formatted as text."
            if found["rounded"]
            else "marks a missing value. Fill it in or delete the row."
        )
        raise refuse(joined.count("\n", 0, found.start()), problem)
    if found := _NUMBERS.fullmatch(joined, 1):
        index = joined.count("\n", 1, found.start("formatted"))
        raise refuse(index, "may be a formatted number, several ids or text. Write each id as plain digits.")
    if heading is not None and f"\n{heading}\n" in joined:
        raise refuse(values.index(heading), "repeats the header. Delete the line.")
    last = values[-1]
    if len(values) > 2 and re.search(r"^\D+$|\s", last) and all(map(str.isdecimal, values[:-1])):
        raise refuse(len(values) - 1, "may be a footer or an id. Delete the line.")
    if any(quote in joined for quote in "\"'\u201c\u2018"):
        values = [match[match.lastindex or 0] if (match := _WRAPPED.fullmatch(value)) else value for value in values]
        return _as_integers(values) or values
    return values
