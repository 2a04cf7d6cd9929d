"""However a handler's page is annotated, the job reads the same types from it."""

import sys
import types

import pytest

from orchestrator import InvalidInput
from orchestrator.jobs.job import Types

HEADS = {"deferred": "", "strings": "from __future__ import annotations"}
MODULE = """
from typing import Annotated, NewType
from pydantic import BaseModel, PositiveInt
from orchestrator import App, Ids, Table
{imports}
app = App()

@app.job(source=Table("account", key="id"))
async def enrich(page: {annotation}) -> OnlyForTheChecker: ...

@app.subscriber()
async def audit(status: OnlyForTheChecker) -> None: ...

@app.job(source=Ids())
async def by_id(page: {annotation}): ...

class Unfinished(BaseModel):
    at: Missing | None = None

Sku = NewType('Sku', str)

looped = []
for Kind in (int, str):
    @app.job(name=Kind.__name__, source=Ids())
    async def one_of_many(page: Page[Kind, Options]): ...
    looped.append(one_of_many)

class Account(BaseModel):
    id: int

class Options(BaseModel):
    region: str

type Customer = Account
type Accounts = Page[Account, Options]
type Paged[T] = Page[T, Options]
"""


@pytest.fixture(params=HEADS)
def load(request, monkeypatch):
    def run(annotation, imports="from orchestrator import Page"):
        module = types.ModuleType("annotated_app")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(HEADS[request.param] + MODULE.format(annotation=annotation, imports=imports), vars(module))
        return module

    return run


@pytest.mark.parametrize("imports", ["from orchestrator import Page", "lazy from orchestrator import Page"])
@pytest.mark.parametrize(
    "annotation",
    [
        "Page[Account, Options]",
        "'Page[Account, Options]'",
        "Page['Account', 'Options']",
        "Page[Customer, Options]",
        "Accounts",
        "Annotated[Page[Account, Options], 1]",
        "Paged[Account]",
    ],
)
def test_models_defined_after_the_handler_are_found(load, annotation, imports):
    module = load(annotation, imports)
    found = Types(module.enrich)
    assert found.records.validate_python([{"id": "7"}]) == [module.Account(id=7)]
    assert found.params.validate_python({"region": "eu"}) == module.Options(region="eu")


@pytest.mark.parametrize(("annotation", "stored_as"), [("Page[PositiveInt]", "int8"), ("Page[Sku]", "text")])
def test_a_constrained_or_renamed_id_keeps_its_type(load, annotation, stored_as):
    assert Types(load(annotation).by_id).definition(None)["key_types"] == [stored_as]


def test_jobs_made_in_a_loop_keep_their_own_types(load):
    assert [Types(job).record_type for job in load("Page").looped] == [int, str]


def test_a_bare_page_need_not_be_imported(load):
    found = Types(load("Page", imports="").enrich)
    assert (found.records, found.params) == (None, None)


@pytest.mark.parametrize("annotation", ["Page[Missing]", "Missing", "Page[Unfinished]", "Page[Account, Unfinished]"])
def test_a_type_that_is_defined_nowhere_is_named(load, annotation):
    with pytest.raises(InvalidInput, match=r"The page's type in enrich cannot be read: .*'Missing'"):
        Types(load(annotation).enrich)
