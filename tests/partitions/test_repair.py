"""What the operator sees of a damaged partition, and what a repair gives up."""

import json
import random

import lance
import pyarrow as pa
import pytest

from support import codes, contexts, sabotage
from support.api import grant, refused
from support.contexts import Memory
from support.data import ids, partitioned, rows
from support.server import pennon


class Damaged:
    """acme has the ids 1 and 2 from one version, and 3 from the next. globex has 10."""

    def __init__(self, server, harm, **properties):
        self.server, self.admin = server, server.admin
        self.id = partitioned(self.admin, **properties)
        self.acme = f"{self.id}$tenant=acme"
        self.admin.insert(self.id, pa.concat_tables([rows([1, 2]), rows([10], "globex")]))
        self.admin.insert(self.id, rows([3]))
        harm(sabotage.folder_of(server, self.acme), random.Random(0))

    def repair(self, **body):
        (repair,) = self.admin.partition(self.id, "repair", **body)["repairs"]
        assert repair["partition"] == "tenant.acme"
        assert "error" not in repair
        return repair


@pytest.fixture
def damaged(serve, directory):
    return lambda harm, **properties: Damaged(serve(directory), harm, **properties)


def oldest_data_missing(folder, _):
    min(folder.glob("data/*"), key=lambda path: path.stat().st_mtime_ns).unlink()


def newest_data(folder):
    return max(folder.glob("data/*"), key=lambda path: path.stat().st_mtime_ns)


def file_lost_before_other_changes(folder, _):
    lost = newest_data(folder)
    lance.dataset(folder).delete("id = 1")
    lance.write_dataset(rows([4]), folder, mode="append")
    lost.unlink()


def compacted_file_lost(folder, _):
    lance.dataset(folder).optimize.compact_files()
    newest_data(folder).unlink()


def file_of_an_extra_column_lost(folder, rng):
    before = set(folder.glob("data/*"))
    sabotage.extra_column(folder, rng)
    for path in set(folder.glob("data/*")) - before:
        path.unlink()
    for manifest in sorted(folder.glob("_versions/*.manifest"))[1:]:
        manifest.unlink()


@pytest.mark.parametrize(
    ("harm", "lost", "left"),
    [
        (sabotage.empty_manifest, {"lost_versions": [3]}, [1, 2, 3]),
        (sabotage.another_schema, {"lost_versions": [3]}, [1, 2, 3]),
        (sabotage.extra_column, {"lost_columns": ["mine"]}, [1, 2, 3]),
        (sabotage.scrambled_index, {"lost_indexes": ["own"]}, [1, 2, 3]),
        (sabotage.planted_key, {}, [1, 2, 3, 100, 101]),
        (oldest_data_missing, {"lost_rows": 2}, [3]),
        (file_lost_before_other_changes, {"lost_rows": 1}, [2, 4]),
        (compacted_file_lost, {"lost_versions": [4]}, [1, 2, 3]),
        (file_of_an_extra_column_lost, {"lost_columns": ["mine"]}, [1, 2, 3]),
    ],
)
def test_a_dry_run_tells_what_the_repair_then_gives_up(damaged, directory, harm, lost, left):
    space = damaged(harm)
    before = directory.files()
    planned = space.repair(dry_run=True)
    assert directory.files() == before
    assert {key: it for key, it in planned.items() if key.startswith("lost_") and it} == lost
    assert space.repair() == planned
    assert ids(space.admin.query(space.acme)) == left


def test_an_atomic_partition_is_repaired_too(damaged):
    space = damaged(oldest_data_missing, commit_mode="atomic")
    with refused(codes.INVALID_STATE, "tenant.acme"):
        space.admin.query(space.id)
    assert space.repair()["lost_rows"] == 2
    space.admin.insert(space.id, rows([4]))
    assert ids(space.admin.query(space.id)) == [3, 4, 10]


def test_only_an_admin_repairs(damaged):
    space = damaged(sabotage.empty_manifest)
    with refused(codes.DENIED):
        space.admin.with_key(grant(space.id, "writer")).partition(space.id, "repair")
    neighbour = space.admin.with_key(grant(space.id, "admin", tenant="globex"))
    assert neighbour.partition(space.id, "repair") == {"repairs": []}
    assert space.repair()["actions"]


def test_extra_columns_are_ignored_by_wider_reads_and_stop_writes_of_rows(damaged):
    space = damaged(sabotage.extra_column)
    assert space.admin.query(space.id).column_names == ["id", "tenant", "agent", "vector"]
    assert space.admin.query(space.acme)["mine"].to_pylist() == [1, 1, 1]
    with refused(codes.INVALID_STATE, "tenant.acme", "mine"):
        space.admin.insert(space.acme, rows([4]))
    space.admin.table(space.id, "delete", predicate="id = 1")
    assert ids(space.admin.query(space.id)) == [2, 3, 10]


def test_the_commands_show_skip_and_repair_damage(damaged, directory):
    space = damaged(sabotage.empty_manifest)
    env = {"PENNON_URL": space.server.url, "PENNON_API_KEY": space.admin.key}
    assert "damaged" in pennon("partitions", space.id, env=env).stdout
    failed = pennon("query", space.id, env=env)
    assert failed.returncode == 1
    assert "tenant.acme" in failed.stderr
    skipping = pennon("query", space.id, "--skip-damaged", "--json", env=env)
    assert json.loads(skipping.stdout)["id"] == 10
    assert "tenant.acme" in skipping.stderr

    assert pennon("check", *directory.flags).returncode == 1
    mended = pennon("check", *directory.flags, "--repair", "--json")
    report = json.loads(mended.stdout)
    assert (mended.returncode, report["findings"]) == (0, [])
    assert [it["partition"] for it in report["repairs"]] == [f"{space.id}$tenant.acme"]
    assert ids(space.admin.query(space.id)) == [1, 2, 3, 10]


def test_reads_of_records_and_counts_skip_on_request(serve, directory):
    server = serve(directory)
    memory = Memory(server.admin, contexts.create(server.admin))
    memory.add(*({"tenant": it, "text": it, "embedding": [0, 0]} for it in ["acme", "globex"]))
    sabotage.junk_manifest(sabotage.folder_of(server, f"{memory.id}$tenant=acme"), random.Random(0))
    reads = [
        memory.texts,
        lambda **more: memory.found("search", query=[0, 0], **more),
        lambda **more: memory.found("retrieve", text="acme globex", **more),
    ]
    for read in reads:
        with refused(codes.INVALID_STATE, "tenant.acme", "skip_damaged"):
            read()
        assert read(skip_damaged=True) == ["globex"]
    assert server.admin.count(memory.id, skip_damaged=True) == 1
    with refused(codes.INVALID_INPUT, "skip_damaged"):
        memory.call("forget", ids=["a"], skip_damaged=True)


def test_a_dry_run_in_the_query_string_never_repairs(damaged):
    space = damaged(oldest_data_missing)
    path = f"/v1/partition/{space.id}/repair"
    with refused(codes.INVALID_INPUT, "dry_run=true"):
        space.admin.call("POST", f"{path}?dry_run")
    for _ in range(2):
        assert space.admin.call("POST", path, dry_run=True)["repairs"][0]["lost_rows"] == 2


def test_rows_that_cannot_take_a_missed_change_are_left_to_the_operator(damaged):
    def harm(folder, rng):
        lance.write_dataset(rows([1000]), folder, mode="append")
        sabotage.junk_manifest(folder, rng)

    space = damaged(harm)
    space.admin.table(space.id, "alter_columns", alterations=[{"path": "id", "data_type": "int8"}])
    (failed,) = space.admin.partition(space.id, "repair")["repairs"]
    assert "change or delete those rows" in failed["error"]
    lance.dataset(sabotage.folder_of(space.server, space.acme)).delete("id = 1000")
    space.repair()
    assert ids(space.admin.query(space.id)) == [1, 2, 3, 10]


def test_a_snapshot_is_read_without_the_partition_that_has_lost_it(damaged):
    space = damaged(lambda *_: None)
    space.admin.table(space.id, "tags/create", tag="s", version=1)
    sabotage.no_folder(sabotage.folder_of(space.server, space.acme), random.Random(0))
    with refused(codes.INVALID_STATE, "tenant.acme"):
        space.admin.count(space.id, tag="s")
    assert space.admin.count(space.id, tag="s", skip_damaged=True) == 1


@pytest.mark.parametrize("tenant", ["acme", "globex"])
def test_json_lines_skip_a_partition_wherever_it_comes(damaged, tenant):
    space = damaged(lambda *_: None)
    folder = sabotage.folder_of(space.server, f"{space.id}$tenant={tenant}")
    sabotage.scrambled_data(folder, random.Random(0))
    body, accept = {"k": 0, "skip_damaged": True}, {"accept": "application/x-ndjson"}
    reply = space.admin.send("POST", f"/v1/table/{space.id}/query", body, accept)
    assert {json.loads(line)["tenant"] for line in reply.data.splitlines()} == {
        "acme",
        "globex",
    } - {tenant}
    assert reply.headers["pennon-skipped"] == f"tenant.{tenant}"
