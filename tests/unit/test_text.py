import pytest

from orchestrator.jobs.text import cause_of, clean, traceback_of


def test_unprintable_characters_are_replaced() -> None:
    assert clean("a\0b\x1b\ud800\tc\r\nd é😀") == "a\ufffdb\ufffd\ufffd\tc\nd é😀"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgres://ann:hunter2@db/x", "postgres://***@db/x"),
        ("postgres://ann:hu/nt#er@2@db/x", "postgres://***@db/x"),
        ("https://hunter2@host", "https://***@host"),
        ("GET /a?page=2&API_Key=hunter2&q=x", "GET /a?page=2&API_Key=***&q=x"),
        ("'https://h/?X-Amz-Signature=hunter2'", "'https://h/?X-Amz-Signature=***'"),
        ("/cb?code=hunter2&zipcode=1", "/cb?code=***&zipcode=1"),
        ("host=db password=hunter2", "host=db password=***"),
        ("Authorization: Bearer a.b-c_d", "Authorization: Bearer ***"),
        ("bearer token-hunter2", "bearer ***"),
        ("Basic YW5uOmh1bnRlcjI=", "Basic ***"),
    ],
)
def test_credentials_are_masked(text: str, expected: str) -> None:
    assert clean(text) == expected


@pytest.mark.parametrize(
    "text", ["Basic plan required", "Bearer token expired.", "http://h:80/u/ann@x.org", '["http://h","ann@x.org"]']
)
def test_ordinary_text_is_kept(text: str) -> None:
    assert clean(text) == text


@pytest.mark.parametrize("form", ["x://ann:{}@h", "x://{}@h", "/a?token={}", "Bearer {}"])
@pytest.mark.parametrize("length", [20, 5000])
def test_no_cut_leaves_part_of_a_secret(form: str, length: int) -> None:
    for padding in range(60):
        cleaned = clean(" " * padding + form.format("Z9" * length) + " and so on" * 500, 50)
        assert "Z" not in cleaned
        assert len(cleaned) <= 50


@pytest.mark.parametrize("unit", ["x", "://", "?key", "Bearer ", "\0", "a://b:", "'", "a."])
def test_huge_text_is_cut(unit: str) -> None:
    text = unit * (10_000_000 // len(unit))
    assert len(clean(text)) <= 2000
    assert clean(text).endswith("…")
    assert len(cause_of(text)) <= 200


def test_a_traceback_keeps_its_end_and_its_frames() -> None:
    cause = None
    for number in range(20):
        try:
            raise ValueError(f"error {number} x://ann:hunter2@h \0" + "y" * 100_000) from cause
        except ValueError as error:
            cause = error
    assert cause is not None
    text = traceback_of(cause)
    assert len(text) == 8000
    assert "ValueError: error 19 x://***@h \ufffd" in text
    assert "in test_a_traceback_keeps" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("HTTP 422 Bad from POST https://h/a/17", "HTTP 422 Bad from POST https://h/a/<n>"),
        ("S3Error: can't read 'a b' after 1.5 s.", "S3Error: can't read <value> after <n> s."),
        ("no abcdefab-0000-4000-8000-000000000001 or cus_9x or ann@x.org", "no <id> or <id> or <id>"),
        ('constraint "a_pkey" Key (id)=(ann) exists', 'constraint "a_pkey" Key (id)=<value> exists'),
        ('{"error":"no plan 7","name":"Ann","id":3}', '{"error":"no plan <n>","name":<value>,"id":<n>}'),
        ("balance is -5", "balance is <n>"),
    ],
)
def test_causes_drop_what_varies(message: str, cause: str) -> None:
    assert cause_of(message) == cause
