"""docs/jobs.md: its examples run, and its tables name what the code has."""

import inspect
import re

import pytest

from orchestrator import App, Client, Page, Retry
from orchestrator.testing import open_engine
from tests import docs

PAGE = "docs/jobs.md"
TABLES = """
CREATE TABLE account (id int PRIMARY KEY, name text, region text, slug text);
CREATE TABLE score (account_id int PRIMARY KEY, points int);
CREATE TABLE report (seen int, failed int);
INSERT INTO account SELECT i, CASE i WHEN 4 THEN '' ELSE 'Name' || i END, CASE WHEN i <= 6 THEN 'EU' ELSE 'US' END
FROM generate_series(1, 9) i
"""


async def test_the_examples(database_url, monkeypatch):
    example, asked = docs.load(PAGE), []

    class Vendor:
        async def score(self, id, idempotency_key):
            asked.append(idempotency_key)
            if id == 2:
                raise example.NoSuchAccount
            return None if id == 3 and asked.count(idempotency_key) == 1 else id * 10

    monkeypatch.setenv("ORCHESTRATOR_DATABASE_URL", database_url)
    async with open_engine(example.app, database_url=database_url, setup=TABLES, context=Vendor()) as engine:
        assert await example.slug_a_region("EU") == ["4 has no name"]
        await engine.settle()
        scoring, slugging = await engine.client.runs()
        assert (scoring.parent_id, scoring.success, len(asked)) == (slugging.run_id, 4, 6)
        assert [error.message for error in await engine.client.errors(scoring)] == ["unknown to the vendor"]
        assert await engine.fetch("SELECT * FROM report") == [{"seen": 6, "failed": 1}]
        assert await engine.fetch("SELECT sum(points) FROM score") == [{"sum": 150}]


def rows_under(heading):
    tables = re.findall(rf"^\| {re.escape(heading)} \|.*\n.*\n((?:\|.*\n)+)", (docs.ROOT / PAGE).read_text(), re.M)
    return [row.strip("| ").split(" | ") for table in tables for row in table.splitlines()]


@pytest.mark.parametrize(
    ("heading", "function"), [("Option of `@app.job`", App.job), ("Option of `app.resource(name)`", App.resource)]
)
def test_every_option_is_listed_with_its_default(heading, function):
    parameters = inspect.signature(function).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "source"}
    listed = {name.strip("`"): default for name, default, _ in rows_under(heading)}
    assert listed.keys() == defaults.keys()
    for name, default in listed.items():
        assert defaults[name] == (eval(default.strip("`"), {"Retry": Retry}) if default[0] == "`" else None), name


@pytest.mark.parametrize(("heading", "owner"), [("`client.`", Client), ("`page.`", Page)])
def test_every_listed_method_takes_the_listed_arguments(heading, owner):
    calls = re.findall(r"(\w+)\((.*?)\)`", " ".join(row[0] for row in rows_under(heading)))
    assert len(calls) > 10
    for name, arguments in calls:
        assert set(re.findall(r"(\w+)=", arguments)) <= inspect.signature(getattr(owner, name)).parameters.keys()
