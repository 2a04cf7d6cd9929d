"""Subscribers and webhook files that cannot work are refused at once."""

import subprocess
import sys
from typing import get_args

import pytest
from orchestrator_events import Command
from pydantic import ValidationError

from orchestrator import App, InvalidInput
from orchestrator.subscribers.webhook_file import read_webhooks

SECRET = "whsec_" + "S3CRETS3CRET" * 3
URL = 'url = "https://user:S3CRET@example.com/S3CRET"\n'
GOOD = f'[webhooks.crm]\n{URL}secret = "{SECRET}"\n'


@pytest.mark.parametrize(
    ("options", "handler", "message"),
    [
        ({"phases": {"completed"}}, lambda status: None, "Did you mean 'Completed'"),
        ({"jobs": []}, lambda status: None, "would match nothing"),
        ({"start": "earliest"}, lambda status: None, "'registration' or 'beginning'"),
        ({"retry": 3}, lambda status: None, "must be a Retry"),
        ({"concurrency": 0}, lambda status: None, "concurrency must be"),
        ({}, lambda: None, "must take the status"),
        ({"name": "taken"}, lambda status: None, "Two subscribers are named taken"),
        ({"name": "a b"}, lambda status: None, "must be 1 to 100 letters"),
    ],
)
def test_a_bad_subscriber(options, handler, message):
    app = App()
    app.subscriber(name="taken")(print)
    with pytest.raises(InvalidInput, match=message):
        app.subscriber(**{"name": "notify"} | options)(handler)


@pytest.mark.parametrize("decorator", ["job", "subscriber"])
def test_a_decorator_without_parentheses(decorator):
    with pytest.raises(InvalidInput, match=rf"Write @app.{decorator}\(\) with"):
        getattr(App(), decorator)(print)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD.replace("webhooks.", "webhook."), r"only \[webhooks.NAME\] tables"),
        (GOOD + "phase = 'Failed'", "Did you mean 'phases'"),
        (GOOD + "phases = ['Done']", "'Done' is not a phase"),
        (GOOD + "jobs = [1]", "jobs must be text or a list"),
        (GOOD + "timeout = 'soon'", "not a duration"),
        (GOOD + "retry = { tries = 3 }", "Unknown key 'tries'"),
        (GOOD + "retry = { attempts = 0 }", "at least 1"),
        (GOOD + "secret_env = 'X'", "exactly one of secret and secret_env"),
        (GOOD.replace("https", "ftp"), "must look like https://"),
        (GOOD.replace(".com", ".com:S3CRET"), "must look like https://"),
        (GOOD.replace(SECRET, "S3CRET"), "at least 24 random bytes"),
        (GOOD.replace("secret =", "secret_env ="), "not its value"),
        (f"[webhooks.crm]\n{URL}secret_env = 'UNSET_VARIABLE'", "UNSET_VARIABLE that secret_env names is not set"),
        (GOOD.rstrip('"\n'), "not valid TOML"),
        pytest.param("#" * 2_000_000, "larger than 1 MiB", id="huge"),
        (None, "Cannot read the webhooks file"),
    ],
)
def test_a_bad_webhook_file_is_explained_without_its_secrets(tmp_path, text, message):
    path = tmp_path / "webhooks.toml"
    if text is not None:
        path.write_text(text)
    with pytest.raises(InvalidInput, match=message) as refusal:
        read_webhooks(path)
    assert "S3CRET" not in str(refusal.value).replace(str(path), "")


def test_a_webhook_is_retried_for_over_a_day_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_URL", "https://example.com/S3CRET")
    (tmp_path / "webhooks.toml").write_text(GOOD.replace(URL, "url_env = 'HOOK_URL'\n"))
    (webhook,) = read_webhooks(tmp_path / "webhooks.toml")
    retry = webhook.subscriber.retry
    assert 24 < sum(map(retry.backoff, range(1, retry.attempts))) / 3600 < 32
    assert "S3CRET" not in repr(webhook)


@pytest.mark.parametrize("model", get_args(Command))
@pytest.mark.parametrize("field", ["url", "webhook", "callback_url", "reply_to"])
def test_a_command_cannot_name_a_url(model, field):
    required = {"job": "j"} if "job" in model.model_fields else {"command_id": "c"}
    with pytest.raises(ValidationError, match="Extra inputs"):
        model.model_validate(required | {field: "https://example.com"})


def test_the_contract_loads_nothing_that_pydantic_does_not():
    script = """
import sys
from pydantic import BaseModel, Field
class Model(BaseModel):
    n: int = Field(ge=1)
top_level = lambda: {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
before = top_level()
import orchestrator_events
print(*top_level() - before)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["orchestrator_events"]
