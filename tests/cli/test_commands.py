"""The commands that work against a running server."""

import json
import subprocess

import pytest

from support import contexts
from support.contexts import Memory
from support.data import ids, partitioned, rows_of, unique
from support.server import pennon


@pytest.fixture
def run(admin):
    def command(*arguments, fails=False, answer=""):
        env = {"PENNON_URL": admin.url, "PENNON_API_KEY": admin.key}
        done = pennon(*map(str, arguments), env=env, input=answer)
        assert done.returncode == int(fails), done.stderr
        return done.stderr if fails else done.stdout

    return command


@pytest.fixture
def filled(admin):
    name = partitioned(admin)
    admin.insert(name, rows_of(("acme", "a"), ("acme", "b"), ("a b+c", "\x1b[2J")))
    return name


def test_a_namespace_is_created_from_a_schema_file(run, admin, tmp_path):
    name, file = unique(), tmp_path / "schema.json"
    field = {"name": "day", "type": {"type": "utf8"}, "nullable": True}
    file.write_text(json.dumps({"fields": [field]}))
    run("namespace", "create", name, "--partition-by", "day", "--schema", file)
    assert admin.partitions(name) == []
    assert "exists" in run("namespace", "create", name, fails=True)


def test_partitions_are_listed_for_people_and_for_scripts(run, filled):
    assert [line.split() for line in run("partitions", f"{filled}$tenant=acme").splitlines()] == [
        ["PARTITION", "SPEC", "ROWS", "VERSION"],
        [f"{filled}$tenant.acme", "1", "2", "1"],
    ]
    (listed,) = json.loads(run("partitions", f"{filled}$tenant=a b+c", "--json"))
    assert (listed["values"], listed["num_rows"]) == ({"tenant": "a b+c"}, 1)


def test_a_query_filters_searches_and_keeps_text_harmless(run, filled):
    shown = run("query", filled, "--filter", "id = 2", "--columns", "id,agent")
    assert shown.split() == ["id", "agent", "2", r"\u{1b}[2J"]
    lines = run("query", filled, "--vector", "-1,0", "--limit", 2, "--json").splitlines()
    assert [json.loads(line)["id"] for line in lines] == [0, 1]
    found = run("query", filled, "--text", "b", "--text-columns", "agent", "--json")
    assert json.loads(found)["id"] == 1
    assert "nothing" in run("query", filled, "--filter", "nothing = 1", fails=True)


def test_a_layout_evolves_and_rows_follow(run, admin, filled):
    assert "spec 2" in run("evolve", filled, "--partition-by", "tenant, agent")
    assert json.loads(run("repartition", filled, "--json")) == {"partitions_moved": 2}
    assert [partition["spec_id"] for partition in admin.partitions(filled)] == [2, 2, 2]


def test_forget_shows_what_will_go_and_asks(run, admin, filled):
    for answer in ["", "n\n"]:
        asked = run("forget", f"{filled}$tenant=acme", answer=answer, fails=True)
        assert f"{filled}$tenant.acme" in asked
        assert "these 2 rows" in asked
    assert "selector is empty" in run("forget", filled, "--yes", fails=True)
    assert admin.count(filled) == 3
    run("forget", f"{filled}$tenant=acme", answer="y\n")
    assert ids(admin.query(filled)) == [2]


def test_completions_are_a_script_that_bash_takes(run):
    script = run("completions", "bash") + '\n_pennon pennon part pennon; echo "${COMPREPLY[@]}"'
    setup = "COMP_WORDS=(pennon part); COMP_CWORD=1\n"
    assert subprocess.check_output(["bash"], input=setup + script, text=True) == "partitions\n"


@pytest.fixture
def memory(admin):
    return Memory(admin, contexts.create(admin) + "$tenant=acme")


FIRST = '{"text": "é one", "created_at": "2026-01-31T08:00:00Z"}'
SECOND = '{"text": "two", "created_at": "2026-01-31T09:00:00Z"}'
SAVED = {
    "plain": f"{FIRST}\n{SECOND}\n",
    "windows": f"\ufeff{FIRST}\r\n\r\n  \r\n{SECOND}",
    "array": f"\ufeff\n[\n  {FIRST},\r\n  {SECOND}\n]\n",
    "zones": f"{FIRST}\n{SECOND}".replace("T08:00:00Z", " 08:00:00").replace(
        "09:00:00Z", "10:00:00+01:00"
    ),
}


@pytest.mark.parametrize("form", SAVED)
def test_import_reads_files_as_people_save_them(run, memory, tmp_path, form):
    (file := tmp_path / "in.jsonl").write_bytes(SAVED[form].encode())
    for _ in range(2):
        assert run("import", memory.id, file) == "imported 2 records\n"
    assert [(record["text_payload"], record["created_at"]) for record in memory.records()] == [
        ("é one", "2026-01-31T08:00:00Z"),
        ("two", "2026-01-31T09:00:00Z"),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f'{FIRST}\n\n{{"text": '.encode(), "line 3"),
        (f'[{FIRST},\n\n{{"text": "x", "expires_at": 5}}]'.encode(), "line 3: expires_at"),
        ((f"{FIRST}\n" * 1500 + '{"txet": "x"}').encode(), "line 1501: txet"),
        (FIRST.encode("utf-16"), "not UTF-8"),
        (f'{FIRST}\n{{"text": "x", "tenant": "other"}}\n{FIRST}'.encode(), "line 2: "),
    ],
    ids=["syntax", "array", "late", "utf-16", "foreign"],
)
def test_a_bad_file_is_located_and_imports_nothing(run, memory, tmp_path, content, words):
    (file := tmp_path / "in.jsonl").write_bytes(content)
    assert words in run("import", memory.id, file, fails=True)
    assert memory.records() == []


def test_an_export_imports_as_the_same_records(run, admin, memory, tmp_path):
    hidden = {"text": "gone", "expires_at": "2001-01-01T00:00:00Z", "embedding": [0.1, 2]}
    memory.add(hidden, *({"text": str(n), "metadata": {"n": n}} for n in range(1200)))
    (file := tmp_path / "out.jsonl").write_text(run("export", memory.id))
    copy = Memory(admin, contexts.create(admin))
    assert json.loads(run("import", copy.id, file, "--json")) == {"records": 1201}
    everything = {"limit": 1000, "include_expired": True}
    assert copy.records(**everything) == memory.records(**everything)
