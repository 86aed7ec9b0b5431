"""The write-ahead log of LanceDB's `enable_rte`, which the server cannot read."""

import lancedb
import pyarrow as pa
import pytest

from support import clients, codes
from support.api import refused
from support.data import ids, partitioned
from support.roots import files_holding
from support.subject import Subject

KEY = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})
SCHEMA = pa.schema([KEY, ("tenant", pa.string()), ("text", pa.string())])
MARKER = "zq8logged4xv"


def row(id, text="stored", tenant="acme"):
    return pa.table({"id": [id], "tenant": [tenant], "text": [text]}, SCHEMA)


def upsert(table, rows):
    table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(rows)


def opened(admin, kind):
    subject = Subject.create(admin, kind, row(1))
    namespace, name = subject.id.split("$")
    return subject, clients.connect(admin).open_table(name, namespace_path=[namespace])


def test_the_commit_that_turns_the_log_on_is_refused(admin):
    subject, table = opened(admin, "partition")
    # Lance only logs the server's reason.
    with pytest.raises(Exception, match="version 2"):
        table.enable_rte(lancedb.RTEWriteSpec.unsharded())
    upsert(table, row(2))
    assert ids(subject.query()) == [1, 2]


def test_a_plain_table_that_commits_to_storage_is_not_read_short(admin):
    subject, table = opened(admin, "table")
    table.enable_rte(lancedb.RTEWriteSpec.unsharded())
    upsert(table, row(2))
    table.close_rte_writers()
    with refused(codes.INVALID_STATE, "enable_rte"):
        admin.query(subject.id)


def test_rows_logged_behind_the_servers_back_are_never_passed_over(serve, directory, tmp_path):
    admin = serve(directory, "--no-auth", env={}).admin
    name = partitioned(admin, "bucket(tenant, 1)", schema=SCHEMA)
    admin.insert(name, pa.concat_tables([row(0, tenant="other"), row(1)]))
    (partition,) = admin.partitions(name)
    (tmp_path / "direct.lance").symlink_to(partition["location"].removeprefix("file://"))
    table = lancedb.connect(tmp_path).open_table("direct")
    table.enable_rte(lancedb.RTEWriteSpec.unsharded())
    assert admin.count(name) == 2
    upsert(table, row(2, MARKER))
    table.close_rte_writers()

    with refused(codes.INVALID_STATE, "enable_rte"):
        admin.count(name)
    with refused(codes.INVALID_STATE, "enable_rte"):
        admin.table(f"{name}$tenant=acme", "drop")
    admin.partition(name, "evolve", partition_by="tenant")
    with refused(codes.INVALID_STATE, "enable_rte"):
        admin.partition(name, "repartition")
    assert ids(lancedb.connect(tmp_path).open_table("direct").to_arrow()) == [0, 1, 2]

    admin.namespace(name, "drop", behavior="Cascade")
    assert files_holding(directory, MARKER) == []


def test_an_erasure_deletes_a_log_that_was_turned_off(serve, directory):
    admin = serve(directory, "--no-auth", env={}).admin
    name = partitioned(admin, "bucket(tenant, 1)", schema=SCHEMA)
    admin.insert(name, pa.concat_tables([row(0, tenant="other"), row(1)]))
    (partition,) = admin.partitions(name)
    log = directory.path / partition["location"].removeprefix("file://") / "_0badcafe_mem_wal"
    log.mkdir()
    (log / "entry.arrow").write_text(MARKER)
    admin.table(f"{name}$tenant=acme", "drop")
    assert files_holding(directory, MARKER) == []
