"""Pennon beside the reference server, pylance's RestAdapter over a DirectoryNamespace.

The two get the same random requests and must give the same answers, but for the differences in
docs/reference-differences.md. Each of those has an example here, so the list cannot outlive them.
"""

import itertools
import os
import re
from dataclasses import replace

import pytest
from lance.namespace import RestAdapter

from support import codes
from support.api import Api
from support.data import unique
from support.process import REPOSITORY
from support.steps import WORDS, Refusal, Step, Steps

SEED = int(os.environ.get("PENNON_SEED", "1"))
STEPS = int(os.environ.get("PENNON_DIFFERENTIAL_STEPS", "400"))
ONE_SIDED_FIELDS = {
    "describe": ["stats", "metadata", "managed_versioning"],
    "declare": ["managed_versioning"],
    "delete": ["num_deleted_rows"],
    "index/vector_idx/stats": ["distance_type"],
}


@pytest.fixture
def reference(tmp_path):
    with RestAdapter("dir", {"root": str(tmp_path)}, host="127.0.0.1", port=0) as running:
        yield Api(f"http://127.0.0.1:{running.port}")


def without(answer, *names):
    return {name: value for name, value in answer.items() if name not in names}


def explained(step, ours, theirs):
    """Whether the answers are equal, or differ in a way that leaves the two servers in step."""
    if ours == theirs:
        return True
    if isinstance(ours, Refusal):
        if ours.code == codes.NAMESPACE_NOT_FOUND:  # Missing namespace
            return theirs in (Refusal(codes.TABLE_NOT_FOUND), {"namespaces": []}, {"tables": []})
        if step.operation == "tags/update" and theirs == Refusal(codes.TAG_NOT_FOUND):
            return ours.code == codes.VERSION_NOT_FOUND  # Missing tag and version
        # Vague codes
        vague = [Refusal(codes.INTERNAL), Refusal(codes.INVALID_INPUT)]
        exact = [codes.COLUMN_NOT_FOUND, codes.VERSION_NOT_FOUND, codes.SCHEMA_MISMATCH]
        return theirs in vague and ours.code in [*exact, codes.INVALID_INPUT]
    if isinstance(theirs, Refusal):
        return False
    if "full_text_query" in step.fields:  # Text scores
        return unscored(ours) == unscored(theirs)
    skipped = ONE_SIDED_FIELDS.get(step.operation, [])  # Optional fields
    if step.operation == "create" and step.fields.get("mode") == "exist_ok":
        skipped = ["version"]
    if step.operation == "stats" and ours["num_rows"] < theirs["num_rows"]:  # Deleted rows
        return fragments_and_indexes(ours) == fragments_and_indexes(theirs)
    return bool(skipped) and without(ours, *skipped) == without(theirs, *skipped)


def unscored(answer):
    return answer["types"], sorted(
        repr(sorted(without(row, "_score").items())) for row in answer["rows"]
    )


def fragments_and_indexes(stats):
    return stats["fragment_stats"]["num_fragments"], stats["num_indices"]


def would_part_them(step, api):
    """Root rename and Empty update. The other differences of this kind are never drawn."""
    if step.operation == "rename":
        return "$" not in step.id
    counted = replace(step, operation="count_rows", fields=without(step.fields, "updates"))
    return step.operation == "update" and counted.answer(api) == 0


def test_random_requests_get_the_same_answers(serve, directory, reference):
    pennon, done, successes = serve(directory).admin, [], set()
    for step in itertools.islice(Steps(SEED), STEPS):
        if would_part_them(step, reference):
            continue
        ours, theirs = step.answer(pennon), step.answer(reference)
        done.append(step)
        if not explained(step, ours, theirs):
            recent = "\n".join(map(str, done[-20:]))
            pytest.fail(
                f"With PENNON_SEED={SEED}, the answers differ at step {len(done)}, the last of:\n"
                f"{recent}\nPennon:    {ours}\nReference: {theirs}",
                pytrace=False,
            )
        if not isinstance(ours, Refusal):
            successes.add((step.kind, re.sub(r"\w+_idx/", "", step.operation)))
    assert len(successes) >= 25, "too few kinds of request succeeded for the run to show much"


class Example:
    """A namespace with the table `t`, whose ids are 0 to 5."""

    def __init__(self, api):
        self.api, self.ns, self.steps = api, unique(), Steps(0)
        self.namespace("create")
        self.table("create", self.steps.rows("t", 6))

    def namespace(self, operation, below="", **fields):
        return Step("namespace", self.ns + below, operation, fields).answer(self.api)

    def table(self, operation, rows=None, name="t", **fields):
        return Step("table", f"{self.ns}${name}", operation, fields, rows).answer(self.api)

    def new_row(self):
        return self.steps.rows("t", 1)

    def search(self, vector, **fields):
        return len(self.table("query", vector=vector, k=2, **fields)["rows"])


def declared_table(at):
    at.table("declare", name="u")
    return at.table("count_rows", name="u"), at.table("query", name="u", k=0, vector={})


def deleted_rows(at):
    at.table("delete", predicate="id < 2")
    return at.table("stats")["num_rows"]


def a_filter_changes_text_scores(at):
    text = {"string_query": {"query": " ".join(WORDS), "columns": ["text"]}}
    search = {"k": 0, "vector": {}, "full_text_query": text, "prefilter": True}
    (row,) = at.table("query", filter="id = 1", **search)["rows"]
    return row not in at.table("query", **search)["rows"]


def root_rename(at):
    name = unique("t")
    at.api.create(name, at.new_row())
    return Step("table", name, "rename", {"new_table_name": unique("t")}).answer(at.api)


def plus_in_a_path(at):
    at.api.send("POST", f"/v1/namespace/{at.ns}$a+b/create", {})
    return at.namespace("list")["namespaces"]


def optional_fields(at):
    described = at.table("describe", load_detailed_metadata=True)
    return described.keys() & {"stats", "metadata"}


def namespace_modes(at):
    return at.namespace("create", mode="overwrite"), at.namespace("drop", behavior="cascade")


INTERNAL, UNSUPPORTED = Refusal(codes.INTERNAL), Refusal(codes.UNSUPPORTED)
INVALID, NO_TABLE = Refusal(codes.INVALID_INPUT), Refusal(codes.TABLE_NOT_FOUND)
NO_NAMESPACE = Refusal(codes.NAMESPACE_NOT_FOUND)
# For each difference: an example, Pennon's answer, and the reference's.
DIFFERENCES = {
    "Vague codes": (lambda at: at.table("count_rows", predicate="n >"), INVALID, INTERNAL),
    "Missing namespace": (
        lambda at: (at.namespace("list", "$missing"), at.table("exists", name="missing$t")),
        (NO_NAMESPACE, NO_NAMESPACE),
        ({"namespaces": []}, NO_TABLE),
    ),
    "Missing tag and version": (
        lambda at: at.table("tags/update", tag="missing", version=9),
        Refusal(codes.VERSION_NOT_FOUND),
        Refusal(codes.TAG_NOT_FOUND),
    ),
    "Namespace modes": (namespace_modes, ({}, {}), (UNSUPPORTED, UNSUPPORTED)),
    "Plus in a path": (plus_in_a_path, ["a b"], ["a+b"]),
    "Root rename": (root_rename, {}, UNSUPPORTED),
    "Declared table": (declared_table, (0, Refusal(codes.INVALID_STATE)), (NO_TABLE, NO_TABLE)),
    "Unknown field": (lambda at: at.table("count_rows", predicat="id = 1"), INVALID, 6),
    "Merge default": (
        lambda at: at.table("merge_insert", at.new_row(), on="id", when_matched_update_all=True)[
            "num_inserted_rows"
        ],
        0,
        1,
    ),
    "Empty update": (
        lambda at: at.table("update", predicate="id < 0", updates=[["n", "1"]])["version"],
        2,
        1,
    ),
    "Search offset": (lambda at: at.search({"single_vector": [0, 0]}, offset=1), 2, 1),
    "Text scores": (a_filter_changes_text_scores, True, False),
    "Deleted rows": (deleted_rows, 4, 6),
    "Optional fields": (optional_fields, {"stats"}, set()),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_known_difference_is_still_there(admin, reference, name):
    example, ours, theirs = DIFFERENCES[name]
    assert (example(Example(admin)), example(Example(reference))) == (ours, theirs)


def test_the_manual_lists_the_known_differences():
    page = (REPOSITORY / "docs/reference-differences.md").read_text()
    assert re.findall(r"^\| (\w[^|]*) \|", page, re.MULTILINE)[1:] == list(DIFFERENCES)
