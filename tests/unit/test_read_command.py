"""Commands as outside programs write them, well and badly."""

import pytest
from cloudevents.core.bindings import kafka
from cloudevents.core.v1.event import CloudEvent

from orchestrator.bus.base import Partition, Record
from orchestrator.bus.commands import BadCommand, read_command

START = b'{"type": "StartRun", "id": "c-1", "job": "j", %s}'
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def read(value, headers=(), offset=7, undecodable=None):
    return read_command(Record(Partition("commands", 0), offset, 1000, None, value, headers, undecodable))


def test_a_command_without_an_id_gets_a_stable_one():
    value = b'\xef\xbb\xbf{"type": "StartRun", "job": "j"}'
    received = read(value, [("traceparent", b"nonsense")])
    assert (received.has_own_id, received.traceparent) == (False, None)
    assert received.command.id == read(value).command.id != read(value, offset=8).command.id


def test_long_integers_stay_exact():
    command = read(b'{"type": "StartRun", "id": 42, "job": "j", "ids": [%d]}' % (10**25 + 1)).command
    assert (command.id, command.ids) == ("42", [10**25 + 1])


@pytest.mark.parametrize("write", [kafka.to_binary_event, kafka.to_structured_event])
def test_commands_from_the_cloudevents_sdk_are_accepted(write):
    attributes = {"type": "StartRun", "source": "crm", "id": "ce-1", "traceparent": TRACE}
    message = write(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"job": "j"}))
    command, has_own_id, traceparent = read(message.value, list(message.headers.items()))
    assert (command.type, command.id, command.job, has_own_id, traceparent) == ("StartRun", "ce-1", "j", True, TRACE)


BAD = [
    (None, "is null", None),
    (b"", "is empty", None),
    (b"hello", "not JSON", None),
    (b"[1]", "an array, not a JSON object", None),
    (b'{"job": "j"}', "no 'type'", None),
    (b'{"type": "startrun", "id": 5}', "Did you mean 'StartRun'", "5"),
    (b'{"type": "PauseRun"}', "exactly one of", None),
    (b'{"type": "PauseRun", "run_id": "secret"}', "must be a UUID", None),
    (b'{"type": "StartRun", "job": "j", "id": "a\\u0000"}', "'id' must not contain NUL", None),
    (START % b'"params": {"a": "secret\xff"}', "not UTF-8", "c-1"),
    (START % b'"params": {"a": "secret\\ud800"}', "lone surrogate", "c-1"),
    (START % b'"params": {"a": NaN}', "NaN", "c-1"),
    (START % b'"params": {"a": 1e999}', "infinite", "c-1"),
    (START % (b'"params": {"a": %s%s}' % (b"[" * 63, b"]" * 63)), "nested more than 64", "c-1"),
    (START % (b'"params": {"a": %s%s}' % (b"[" * 5000, b"]" * 5000)), "nested more than 64", "c-1"),
    (START % (b'"ids": [%s1]' % (b"1," * 470_000)), "--ids-file", "c-1"),
    (START % b'"pageSize": "secret"', "Did you mean 'page_size'", "c-1"),
    (START % (b'"%s": 1' % (b"\\n" * 5000)), "Unknown field", "c-1"),
    (START % b'"params": "secret"', "'params'", "c-1"),
    (START % b'"ids": [1, true]', "ids[1] must be", "c-1"),
    (START % b'"start_at": "2027-01-01T00:00:00"', "timezone", "c-1"),
]


@pytest.mark.parametrize(("value", "cause", "command_id"), BAD, ids=[cause for _, cause, _ in BAD])
def test_a_bad_command_is_explained_without_its_values(value, cause, command_id):
    with pytest.raises(BadCommand) as caught:
        read(value)
    reason = caught.value.reason
    assert cause in reason
    assert "secret" not in reason and reason.isprintable() and len(reason) <= 1000
    assert caught.value.command_id == command_id


def test_an_undecodable_record_is_a_bad_command():
    with pytest.raises(BadCommand, match="cannot be decoded: torn"):
        read(None, undecodable="torn")
