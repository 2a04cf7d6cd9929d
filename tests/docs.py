"""Takes code from the docs, so that what they show is what the tests run."""

import re
import sys
import types
import uuid
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

ROOT = Path(__file__).parent.parent
_PIECE = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^(?P<level>#+) (?P<title>[^\n]*)", re.M | re.S)


def _found(page: str, section: str | None, language: str) -> list[tuple[int, str]]:
    text, found, inside = (ROOT / page).read_text(), [], None
    for piece in _PIECE.finditer(text):
        if piece["level"]:
            if inside is not None and len(piece["level"]) <= inside:
                inside = None
            if piece["title"] == section:
                inside = len(piece["level"])
        elif piece["language"] == language and (section is None or inside is not None):
            found.append((text.count("\n", 0, piece.start("code")), piece["code"]))
    assert found, f"{page} has no {language} block" + (f" under {section!r}" if section else "")
    return found


def blocks(page: str, section: str | None = None, language: str = "python") -> list[str]:
    """The fenced blocks of a page such as `docs/jobs.md`, or of the section with that heading and its subsections."""
    return [code for _, code in _found(page, section, language)]


def load(page: str, section: str | None = None, **names) -> types.ModuleType:
    """Runs those Python blocks as one module, which begins with `names`. Tracebacks point into the page."""
    loader = SourceFileLoader(f"doc_{uuid.uuid4().hex}", str(ROOT / page))
    module = module_from_spec(spec_from_loader(loader.name, loader))
    vars(module).update(names)
    sys.modules[module.__name__] = module  # pydantic and pickle look classes up by their module.
    for line, code in _found(page, section, "python"):
        exec(compile("\n" * line + code, str(ROOT / page), "exec"), vars(module))
    return module
