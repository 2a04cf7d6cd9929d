import pytest

from orchestrator.cli.ids_file import read_ids
from orchestrator.errors import InvalidInput

KEY = ["account_id"]


@pytest.mark.parametrize(
    "text",
    [
        "3\n10\n2",
        "\ufeff 3 \r\n\r\n10\r\n2\r\n",
        "3\r10\r2\r",
        "3, 10, 2,",
        "'3','10','2'",
        "3,\n10,\n2,\n",
        ",3\n,10\n,2\n",
        '"3" \n "10"\n="2"\n',
        "Account ID\n3\n10\n2",
        "ids\n3\n10\n2",
        "Accounts to fix\n\naccount_id\n3\n10\n2",
        'name,accountId\n"Ann, Jr\nLtd",3\n,,\nBo,10,\nCy,2',
        "Export, January;;\n;;\nname;ACCOUNT_ID;\nAnn, Jr;3;\nBo;10;\nCy;2;",
        "sep=;\nname;account_id\nAnn;3\nBo;10\nCy;2",
        "name\taccount_id\n\t3\nBo\t10\nCy\t2",
        "account_id|name\n3|Ann\n10|Bo\n2|Cy",
        '[3, "10", 2]',
        '{\n"IDs": [3, 10, 2]}',
        '[{"name": "Ann", "Account ID": 3}, {"Account ID": 10}, {"Account ID": 2}]',
        '{"account_id": 3}\r\n\r\n{"account_id": 10}\r\n{"account_id": 2}\r\n',
    ],
)
def test_the_same_ids_saved_in_other_ways(text: str) -> None:
    assert read_ids(text.encode(), key=KEY) == [3, 10, 2]


@pytest.mark.parametrize(
    "ids",
    [
        ["007", "8"],
        ["1", "-0"],
        ["1e10", "1_0", "+1", "٣"],
        ["ann", "bo", "cy"],
        ["auth0|1", "auth0|2"],
        ["10.100.100.100", "10.100.100.101"],
        ["1.0", "1.1"],
        ["{AB-1}", "{AB-2}"],
        ["US", "DE", "FR"],
        ["New York", "Paris", "Rome", "Los Angeles"],
        ["abc123", "456", "78f"],
    ],
)
def test_text_stays_as_it_is(ids: list[str]) -> None:
    assert read_ids("\n".join(ids).encode(), key=KEY) == ids


def test_a_spreadsheets_text_formula() -> None:
    assert read_ids(b'id,n\n="007",1\n"=""010""",2', key=["id"]) == ["007", "010"]


def test_a_chosen_column() -> None:
    assert read_ids(b"account_id,Parent No\n1,5\n2,6", key=KEY, column="parent_no") == [5, 6]
    assert read_ids(b"Ann,5\nBo,6", key=KEY, column="2") == [5, 6]
    assert read_ids(b"a,b,c\n1,2,x", key=["line", "order"], column="c, a") == [["x", 1]]
    with pytest.raises(InvalidInput, match="Did you mean 'parent'"):
        read_ids(b"account_id,parent\n1,5", key=KEY, column="parnet")


@pytest.mark.parametrize(
    "text",
    [
        "1,007\n2,8",
        "Line;note;Order\n007;x;1\n8;;2",
        '[[1, "007"], [2, 8]]',
        '[1, "007"]\n[2, 8]',
        '[{"line": "007", "order": 1}, {"line": "8", "order": 2}]',
    ],
)
def test_composite_keys(text: str) -> None:
    assert read_ids(text.encode(), key=["order", "line"]) == [[1, "007"], [2, "8"]]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        *((text, "no ids") for text in ("", " \n,,\n", "[]", "{}", '{"ids": []}', "account_id,name\n")),
        ("a,b\n1,2", "line 1: no column is named 'account_id'.*--ids-column"),
        ("\ncustomer\n1\n2", "line 2: 'customer' may be a header.*--ids-column"),
        ("ID\nUS\nDE", "line 1: 'ID' may be a header"),
        ("username\nann\nbo", "line 1: .* may be a header"),
        ("ann\naccount_id\nbo", "line 2: .*line 1 above it looks like an id"),
        ("account_id\n1\n\n1.23E+11", "line 4: .*spreadsheet has rounded"),
        ('account_id\n1\n"1,234"', "line 3: .*formatted number"),
        ("1.0\n2.0", "line 1: .*formatted number"),
        ("1 2 3", "line 1: .*several ids"),
        ("account_id\n1\n1,234", "line 3: it has 2 cells"),
        ("account_id,name\n1,Ann\n,Bo", "line 3: column 1 has no id"),
        ('account_id,name\n1,"Ann\n2,Bo', "line 2: .*Check its quotes"),
        ("account_id,account_id\n1,2", "line 1: two of"),
        ("account_id\n1\naccount_id\n2", "line 3: .*repeats the header"),
        ("1\n#N/A\n2", "line 2: .*missing value"),
        ("1\n2\n(2 rows)", "line 3: .*footer"),
        ("1\n2\0", "line 2: .*NUL"),
        ("[1,\n2", "line 2: this is not valid JSON"),
        ("[1, 2.5]", "item 2: .*whole number"),
        ("[true]", "item 1: .*whole number"),
        ('[{"account_id": 1}, {}]', "item 2: 'account_id' is missing"),
        ('[{"a": 1, "b": 2}]', "--ids-column"),
    ],
)
def test_doubt_is_refused(text: str, problem: str) -> None:
    with pytest.raises(InvalidInput, match=problem):
        read_ids(text.encode(), key=KEY)


def test_other_encodings_are_refused() -> None:
    with pytest.raises(InvalidInput, match="line 2: this is not UTF-8"):
        read_ids("ann\nrené".encode("cp1252"), key=KEY)
