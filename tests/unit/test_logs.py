"""The two log formats."""

import json
import logging
import sys

import pytest

from orchestrator import InvalidInput, Settings
from orchestrator.monitoring.logs import configure_logs

log = logging.getLogger("theirs")


@pytest.fixture(autouse=True)
def own_root_logger(monkeypatch):
    level = logging.root.level
    monkeypatch.setattr(logging.root, "handlers", [])
    yield
    logging.root.setLevel(level)
    logging.captureWarnings(False)
    for name in ("aiokafka", "httpx", "httpx2", "httpcore", "httpcore2", "uvicorn"):
        logging.getLogger(name).setLevel(logging.NOTSET)


def log_a_failure():
    secret = "hunter" + "2"
    try:
        raise OSError(f"postgresql://ann:{secret}@db/")
    except OSError:
        log.exception("one\ntwo \x1b[31m Bearer %s", secret, extra={"url": f"/?token={secret}", "rate": float("nan")})


def test_json_is_one_clean_line(capsys):
    configure_logs(Settings())
    log_a_failure()
    [text] = capsys.readouterr().err.splitlines()
    line = json.loads(text, parse_constant=pytest.fail)
    assert (line["level"], line["logger"], line["url"]) == ("error", "theirs", "/?token=***")
    assert "OSError: postgresql://***@db/" in line["traceback"] and "hunter2" not in text


def test_a_terminal_gets_text_that_cannot_drive_it_or_forge_a_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    configure_logs(Settings())
    log_a_failure()
    text = capsys.readouterr().err
    first, *rest = text.splitlines()
    assert first.endswith("ERROR   one") and rest and all(line.startswith("    ") for line in rest)
    assert "\x1b" not in text and "hunter2" not in text


def test_debug_does_not_wake_the_libraries_that_log_payloads(capsys):
    configure_logs(Settings(log_level="DEBUG", log_format="text"))
    logging.getLogger("aiokafka.producer").error("noise")
    logging.getLogger("httpx2").info("noise")
    log.debug("detail")
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("DEBUG   detail")


@pytest.mark.parametrize("name", ["log_level", "log_format"])
def test_a_wrong_setting_is_named(name):
    with pytest.raises(InvalidInput, match=f"ORCHESTRATOR_{name.upper()} is 'loud'"):
        configure_logs(Settings(**{name: "loud"}))
