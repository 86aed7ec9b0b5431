"""Update, delete and merge-insert on tables with unusual columns, row ids or sizes."""

import lance
import pyarrow as pa
import pytest

from support import codes
from support.api import refused
from support.data import unique

ONLY_UPDATE = {"when_not_matched_insert_all": False}
ONLY_INSERT = {"when_matched_update_all": False}


class Stored:
    """A table that pylance wrote, so that it can have any of Lance's options."""

    def __init__(self, api, rows, **options):
        self.api, self.id = api, unique("t")
        self.location = api.table(self.id, "declare")["location"]
        lance.write_dataset(rows, self.location, **options)

    def merge(self, rows, **query):
        reply = self.api.merge(self.id, pa.table(rows), **query)
        return tuple(reply[f"num_{kind}_rows"] for kind in ["updated", "inserted", "deleted"])

    def update(self, column, value, predicate=None):
        self.api.table(self.id, "update", updates=[[column, value]], predicate=predicate)

    def read(self, *columns):
        """The values of these columns, by id."""
        scan = lance.dataset(self.location).scanner(["id", *columns], blob_handling="all_binary")
        rows = [list(row.values()) for row in scan.to_table().to_pylist()]
        assert len({row[0] for row in rows}) == len(rows)
        return {id: tuple(rest) if len(rest) > 1 else rest[0] for id, *rest in rows}


@pytest.fixture
def api(open_server):
    return open_server.admin


def test_changed_rows_keep_their_stable_ids(api):
    rows = pa.table({"id": range(4), "n": range(4)})
    table = Stored(api, rows, enable_stable_row_ids=True, max_rows_per_file=2)
    table.update("n", "n + 10", "id IN (1, 3)")
    table.merge({"id": [9, 3, 0], "n": [0, 0, 0]})
    assert table.read("_rowid", "_row_created_at_version", "_row_last_updated_at_version") == {
        0: (0, 1, 3),
        1: (1, 1, 2),
        2: (2, 1, 1),
        3: (3, 1, 3),
        9: (4, 3, 3),
    }


def test_a_predicate_can_name_row_ids(api):
    table = Stored(api, pa.table({"id": range(3), "n": range(3)}))
    api.table(table.id, "delete", predicate="_rowid = 0")
    table.update("n", "7", "_rowaddr = 2")
    assert table.read("n") == {1: 1, 2: 7}


def marked_blobs(ids, values):
    blob = pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    return pa.table([ids, values, ids], pa.schema([("id", pa.int64()), blob, ("n", pa.int64())]))


def typed_blobs(ids, values):
    return pa.table({"id": ids, "blob": lance.blob_array(values), "n": ids})


@pytest.mark.parametrize(
    ("blobs", "version"), [(marked_blobs, "2.1"), (marked_blobs, "2.2"), (typed_blobs, "2.2")]
)
def test_blobs_survive_changes_and_can_be_merged(api, blobs, version):
    large = b"x" * 200_000
    table = Stored(api, blobs([1, 2, 3], [b"one", large, None]), data_storage_version=version)
    table.update("n", "n + 1")
    table.merge({"id": [2], "n": [9]})
    table.merge(blobs([1, 4], [b"uno", b"four"]))
    assert table.read("blob", "n") == {1: (b"uno", 1), 2: (large, 9), 3: (None, 4), 4: (b"four", 4)}


def test_json_is_kept_and_set_at_any_depth(api):
    def documents(ids, texts):
        values = pa.array(texts, pa.json_())
        nested = pa.StructArray.from_arrays([values], ["doc"])
        return pa.table({"id": ids, "doc": values, "nested": nested})

    table = Stored(api, documents([1, 2], ["[1]", "[2]"]))
    table.update("doc", "'[5]'", "id = 1")
    table.merge(documents([2], ["[6]"]))
    assert table.read("doc", "nested") == {1: ("[5]", {"doc": "[1]"}), 2: ("[6]", {"doc": "[6]"})}


def test_a_merge_takes_some_fields_of_a_struct_in_any_order(api):
    table = Stored(api, pa.table({"id": [1, 2], "s": [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]}))
    table.merge({"s": [{"b": "z", "a": 5}], "id": [1]})
    table.merge({"id": [2, 3], "s": [{"a": 6}, {"a": 7}]})
    assert table.read("s") == {1: {"a": 5, "b": "z"}, 2: {"a": 6, "b": "y"}, 3: {"a": 7, "b": None}}


def test_values_that_do_not_fit_are_refused(api):
    schema = pa.schema([("id", pa.int64()), pa.field("n", pa.int64(), nullable=False)])
    table = Stored(api, pa.table([[1], [1]], schema))
    for rows, code in [
        ({"id": [1], "n": ["one"]}, codes.SCHEMA_MISMATCH),
        ({"id": [1], "n": [1], "other": [1]}, codes.SCHEMA_MISMATCH),
        ({"id": [1], "n": pa.array([None], pa.int64())}, codes.INVALID_INPUT),
        ({"id": [1]}, codes.INVALID_INPUT),
        ({"n": [1]}, codes.INVALID_INPUT),
    ]:
        with refused(code):
            table.merge(rows)
    for value, predicate in [("NULL", None), ("'one'", "id = 99")]:
        with refused(codes.INVALID_INPUT):
            table.update("n", value, predicate)
    assert api.versions(table.id) == [1]


def test_a_repeated_key_is_refused_only_if_it_updates_a_row_twice(api):
    table = Stored(api, pa.table({"id": [1], "n": [10]}))
    twice = {"id": [1, 1], "n": [5, 20]}
    assert table.merge(twice, **ONLY_INSERT) == (0, 0, 0)
    with refused(codes.INVALID_INPUT, "each key once"):
        table.merge(twice)
    assert table.merge(twice, when_matched_update_all_filt="source.n > target.n") == (1, 0, 0)
    assert table.read("n") == {1: 20}


def test_a_merge_into_one_table_may_exceed_the_batch_limit(serve, directory, tmp_path):
    flags = ["--no-auth", "--max-batch-bytes", "200000"]
    api = serve(directory, *flags, env={"TMPDIR": str(tmp_path)}).admin

    def texts(ids, text):
        rows = pa.table({"id": ids, "text": [text * 500] * len(ids)})
        return pa.Table.from_batches(rows.to_batches(max_chunksize=100))

    table = Stored(api, texts(range(1000), "a"), enable_stable_row_ids=True)
    with refused(codes.INVALID_INPUT, "each key once"):
        table.merge(texts([*range(1000), 0], "b"), **ONLY_UPDATE)
    merged = table.merge(texts(range(100, 2000), "b"), when_not_matched_by_source_delete=True)
    assert merged == (900, 1000, 100)
    assert table.read("text", "_rowid") == {id: ("b" * 500, id) for id in range(100, 2000)}
    assert api.versions(table.id) == [1, 2]
    assert not list(tmp_path.iterdir())


def test_a_merge_updates_a_table_in_the_legacy_file_format(api):
    table = Stored(api, pa.table({"id": [1, 2], "v": [1, 2]}), data_storage_version="legacy")
    assert table.merge({"id": [2, 3], "v": [7, 8]}) == (1, 1, 0)
    stored = lance.dataset(table.location).to_table().sort_by("id")
    assert stored["v"].to_pylist() == [1, 7, 8]


def test_the_condition_of_a_merge_takes_column_names_in_any_case(api):
    table = Stored(api, pa.table({"id": [1, 2], "text": ["it's", "b.Text"]}))
    condition = "TARGET.Text = 'it''s' AND source.TEXT = 'b.Text'"
    source = {"id": [1, 2], "text": ["b.Text", "b.Text"]}
    assert table.merge(source, when_matched_update_all_filt=condition) == (1, 0, 0)
