"""The published contract: asyncapi.yaml and the frozen examples."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import get_args

import pytest
from cloudevents.core.bindings import kafka
from orchestrator_events import Command, Event

from orchestrator.bus.wire import envelope

EVENTS = Path(__file__).parents[2] / "events"
PARSER_VERSION = "3.6.3"
VALIDATE = """
const { Parser } = require("@asyncapi/parser");
new Parser().validate(require("fs").readFileSync(0, "utf8"))
    .then(found => console.log(JSON.stringify(found.filter(each => each.severity === 0))));
"""


def example(model) -> bytes:
    return (EVENTS / "examples" / f"{model.__name__}.json").read_bytes()


@pytest.mark.parametrize("model", get_args(Command | Event))
def test_the_frozen_example_is_read_whole(model):
    read = model.model_validate_json(example(model)).model_dump(mode="json", exclude_unset=True)
    assert read | {"time": None} == json.loads(example(model)) | {"time": None}


@pytest.mark.parametrize("model", get_args(Event))
def test_the_cloudevents_sdk_reads_what_we_publish(model):
    key, value, headers = envelope(example(model))
    event = kafka.from_binary_event(kafka.KafkaMessage(dict(headers), key, value))
    body = json.loads(value)
    assert (event.get_type(), event.get_id(), event.get_data()) == (model.__name__, body["id"], body)
    expected = {"Heartbeat": None, "Continuation": f"{body.get('run_id')}:0"}.get(model.__name__, body.get("run_id"))
    assert (key and key.decode()) == expected


def test_asyncapi_is_current():
    rendered = runpy.run_path(str(EVENTS / "generate_asyncapi.py"))["render"]()
    assert (EVENTS / "asyncapi.yaml").read_text() == rendered, "Run `python events/generate_asyncapi.py`."


@pytest.mark.skipif(not shutil.which("npm"), reason="The AsyncAPI parser needs Node.js and npm.")
def test_the_official_parser_accepts_asyncapi():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "heartbeat-orchestrator" / f"asyncapi-parser-{PARSER_VERSION}"
    if not (folder / "package-lock.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        options = ["--prefix", folder, "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(["npm", "install", *options, f"@asyncapi/parser@{PARSER_VERSION}"], check=True)

    def errors(text):
        return json.loads(subprocess.check_output(["node", "-e", VALIDATE], input=text, text=True, cwd=folder))

    document = (EVENTS / "asyncapi.yaml").read_text()
    assert errors(document) == []
    assert errors(document.replace("action: send", "action: shout"))
