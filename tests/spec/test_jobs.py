"""Backfills, materialized views, and the transactions through which their jobs are followed."""

import lance_namespace_urllib3_client as spec
import pyarrow as pa
import pytest

from support import clients, codes, generated
from support.api import Api, ApiError, grant, refused
from support.data import SCHEMA, encoded, ids, partitioned, rows, rows_of
from support.generated import rejected
from support.process import wait_until

CANCEL = {"actions": [{"setStatusAction": {"status": "canceled"}}]}
IDLE = ("--max-running-jobs", "0")
BRISK = ("--job-lease", "2s")
# Over MANY, this compares ten thousand million pairs and keeps none.
ENDLESS = "SELECT a.id FROM t a, t b WHERE a.id + b.id < 0"
MANY = pa.table({"id": range(100_000)})


def transactions(api):
    return spec.TransactionApi(generated.tables(api).api_client)


def views(api):
    return spec.MaterializedViewApi(generated.tables(api).api_client)


def describe(api, id):
    return transactions(api).describe_transaction(id, {})


def ended(api, job):
    wait_until(lambda: describe(api, job).status not in {"Queued", "Running"}, f"{job} ends")
    return describe(api, job)


def succeeded(api, job):
    found = ended(api, job)
    assert found.status == "Succeeded", found.properties.get("error")
    return found.properties


def failed(api, job, code):
    found = ended(api, job)
    assert (found.status, found.properties.get("error_code")) == ("Failed", str(code)), found
    return found.properties.get("error")


def computed(api, table, ids=(1, 2, 3), **expressions):
    api.create(table, rows(ids))
    columns = [{"name": name, "computed": text} for name, text in expressions.items()]
    api.table(table, "add_columns", new_columns=columns)
    return table


def backfill(api, table, column, **fields):
    request = {"column": column} | fields
    return generated.tables(api).alter_table_backfill_columns(table, request).job_id


def create_view(api, id, query, schema=None, **fields):
    request = {"kind": "query", "source_query": query, "output_schema": ""} | fields
    if schema is not None:
        request["output_schema"] = encoded(schema)
    return views(api).create_materialized_view(id, request)


def refresh(api, id, **fields):
    return views(api).refresh_materialized_view(id, None, fields).job_id


def read(api, table):
    return clients.dataset(api, table).to_table()


def column(api, table, name):
    return read(api, table).sort_by("id")[name].to_pylist()


def test_a_backfill_fills_new_rows_and_corrects_changed_ones(server):
    admin = server.admin
    admin.namespace("filled", "create")
    table = computed(admin, "filled$t", twice="id * 2")
    writer = admin.with_key(grant("filled", "writer"))
    assert succeeded(writer, backfill(writer, table, "twice"))["version"] == "3"
    admin.insert(table, rows([4]))
    admin.table(table, "update", predicate="id = 1", updates=[["id", "10"]])
    assert succeeded(writer, backfill(writer, table, "twice"))["fragments_written"] == "2"
    assert column(admin, table, "twice") == [4, 6, 8, 20]
    versions = admin.versions(table)
    assert succeeded(writer, backfill(writer, table, "twice"))["fragments_written"] == "0"
    assert admin.versions(table) == versions


def test_a_backfill_evaluates_only_live_rows_that_match(admin, ns):
    table = computed(admin, f"{ns}$t", [0, 1, 2, 3], share="12 / (id * (id - 1))")
    assert "zero" in failed(admin, backfill(admin, table, "share"), codes.INVALID_INPUT)
    admin.table(table, "delete", predicate="id = 0")
    succeeded(admin, backfill(admin, table, "share", where="id > 2"))
    assert column(admin, table, "share") == [None, None, 2]
    succeeded(admin, backfill(admin, table, "share", where="id = 2"))
    assert column(admin, table, "share") == [None, 6, 2]


def test_a_backfill_computes_the_computed_columns_that_it_reads(admin, ns):
    table = computed(admin, f"{ns}$t", a="id + 1", b="concat(upper(tenant), a)")
    succeeded(admin, backfill(admin, table, "b"))
    assert column(admin, table, "b") == ["ACME2", "ACME3", "ACME4"]


def test_a_backfill_commits_and_stops_as_it_is_told(admin, ns):
    table = computed(admin, f"{ns}$t", [0], twice="id * 2")
    for n in [1, 2, 3]:
        admin.insert(table, rows([n]))
    job = backfill(admin, table, "twice", num_frags=3, commit_granularity=2)
    assert succeeded(admin, job)["version"] == "7"
    assert column(admin, table, "twice") == [0, 2, 4, None]


def test_a_backfill_works_on_a_branch_and_keeps_an_index_true(admin, ns):
    table = computed(admin, f"{ns}$t", twice="id * 2")
    admin.table(table, "create_scalar_index", column="twice", index_type="BTREE")
    admin.table(table, "branches/create", name="dev")
    succeeded(admin, backfill(admin, table, "twice", branch="dev"))
    assert (admin.count(table, "twice = 4", branch="dev"), admin.count(table, "twice = 4")) == (
        1,
        0,
    )
    succeeded(admin, backfill(admin, table, "twice"))
    assert admin.count(table, "twice = 4") == 1


@pytest.mark.parametrize(
    ("fields", "code", "word"),
    [
        ({"column": "nothing"}, codes.COLUMN_NOT_FOUND, "nothing"),
        ({"column": "id"}, codes.INVALID_INPUT, "not a computed column"),
        ({"column": "twice", "where": "nothing > 1"}, codes.INVALID_INPUT, "nothing"),
        ({"column": "twice", "num_frags": 0}, codes.INVALID_INPUT, "num_frags"),
        ({"column": "twice", "cluster": "ray"}, codes.UNSUPPORTED, "cluster"),
    ],
)
def test_a_bad_backfill_is_refused_before_it_is_queued(admin, ns, fields, code, word):
    with rejected(code, word):
        backfill(admin, computed(admin, f"{ns}$t", twice="id * 2"), **fields)


def test_a_tenant_backfills_its_partition_and_only_it_sees_the_job(admin):
    def declared(field, expression):
        keys = {"": "true", ".kind": "sql", ".expression": expression}
        return field.with_metadata({f"computed_column{key}": text for key, text in keys.items()})

    schema = SCHEMA.append(declared(pa.field("next", pa.int64()), "id + 1"))
    schema = schema.set(1, declared(schema.field("tenant"), "'globex'"))
    contexts = partitioned(admin, schema=schema)
    admin.insert(contexts, rows_of(("acme", "a"), ("globex", "a")))
    acme, globex = (admin.with_key(grant(contexts, "writer", tenant=t)) for t in ["acme", "globex"])
    job = backfill(acme, contexts, "next")
    succeeded(acme, job)
    assert column(acme, f"{contexts}$tenant=acme", "next") == [1]
    assert admin.count(contexts, "next IS NULL") == 1
    for id in [job, "job-0"]:
        with rejected(codes.DENIED):
            describe(globex, id)
    with rejected(codes.TRANSACTION_NOT_FOUND):
        describe(globex, f"{contexts}${job}")
    with rejected(codes.INVALID_INPUT, "which partition"):
        backfill(acme, contexts, "tenant")


def test_a_view_holds_its_query_as_of_the_last_refresh(admin, ns):
    admin.create(f"{ns}$Events", rows_of(("acme", "a"), ("acme", "b"), ("globex", "a")))
    writer, view = admin.with_key(grant(ns, "writer")), f"{ns}$totals"
    query = f"SELECT tenant, COUNT(*) AS n FROM {ns}.Events GROUP BY tenant ORDER BY tenant;"
    schema = pa.schema([("tenant", pa.large_string()), ("n", pa.int32())])
    created = create_view(writer, view, query, schema)
    assert (created.version, created.job_id, admin.count(view)) == (1, None, 0)
    assert succeeded(writer, refresh(writer, view))["rows_written"] == "2"
    admin.insert(f"{ns}$Events", rows([9]))
    assert read(admin, view) == pa.table([["acme", "globex"], [2, 1]], schema=schema)
    succeeded(writer, refresh(writer, view, max_rows_per_fragment=1))
    assert read(admin, view)["n"].to_pylist() == [3, 1]
    assert len(clients.dataset(admin, view).get_fragments()) == 2
    succeeded(writer, refresh(writer, view, src_version=1))
    assert read(admin, view)["n"].to_pylist() == [2, 1]
    with rejected(codes.TABLE_EXISTS):
        create_view(writer, view, query)
    with rejected(codes.INVALID_INPUT, "not a materialized view"):
        refresh(writer, f"{ns}$Events")
    with rejected(codes.INVALID_INPUT, "output_limit"):
        refresh(writer, view, output_limit=1)


def test_a_view_shows_its_readers_neither_its_query_nor_its_makers_grants(admin, ns):
    admin.create(f"{ns}$t", rows([1]))
    create_view(admin, f"{ns}$v", f"SELECT id FROM {ns}.t")
    assert admin.table(f"{ns}$v", "describe")["properties"] == {}
    with rejected(codes.INVALID_INPUT, "sample"):
        create_view(admin, f"{ns}$w", f"SELECT id FROM {ns}.t TABLESAMPLE (0 PERCENT)")


def test_an_input_that_simplifies_away_still_cannot_be_dropped(admin, ns):
    computed(admin, f"{ns}$t", one="coalesce(1, id)")
    with refused(codes.SCHEMA_MISMATCH, "one"):
        admin.table(f"{ns}$t", "drop_columns", columns=["id"])


def test_a_view_joins_tables_and_partitions(admin, ns):
    contexts = partitioned(admin)
    admin.insert(contexts, rows_of(("acme", "a"), ("globex", "a"), ("acme", "b")))
    admin.create(f"{ns}$names", pa.table({"agent": ["a", "b"], "name": ["Ann", "Bob"]}))
    query = f"""WITH own AS (SELECT * FROM {contexts}."tenant=acme")
        SELECT id, vector, name, (SELECT count(*) FROM {contexts}) AS total
        FROM own JOIN "{ns}$names" USING (agent)"""
    succeeded(admin, create_view(admin, f"{ns}$v", query, with_no_data=False).job_id)
    assert read(admin, f"{ns}$v").sort_by("id").to_pylist() == [
        {"id": 0, "vector": [0, 0], "name": "Ann", "total": 3},
        {"id": 2, "vector": [2, 0], "name": "Bob", "total": 3},
    ]


@pytest.mark.parametrize("by", ["tenant", "bucket(tenant, 1) AS shared"])
def test_a_view_holds_only_rows_that_its_maker_may_read(admin, ns, by):
    contexts = partitioned(admin, by)
    admin.insert(contexts, rows_of(("acme", "1"), ("globex", "secret"), ("acme", "2")))
    acme = admin.with_key(grant(contexts, "reader", tenant="acme"), grant(ns, "writer"))
    view = f"{ns}$v"
    create_view(acme, view, f"SELECT id FROM {contexts} WHERE CAST(agent AS int) > 0")
    for caller in [acme, admin]:
        succeeded(caller, refresh(caller, view))
        assert ids(read(admin, view)) == [0, 2]
    with rejected(codes.DENIED):
        refresh(admin.with_key(grant(ns, "writer")), view)
    for source in [f'{contexts}."tenant=globex"', "nowhere.t"]:
        with rejected(codes.DENIED):
            create_view(acme, f"{ns}$w", f"SELECT id FROM {source}")


DOUBLING = ", ".join(
    f"c{n + 1} AS (SELECT * FROM c{n} UNION SELECT * FROM c{n})" for n in range(12)
)


@pytest.mark.parametrize(
    "query",
    [
        "COPY (SELECT 1) TO 'out.csv'",
        "CREATE EXTERNAL TABLE x STORED AS CSV LOCATION 'in.csv'",
        "SET datafusion.execution.batch_size = 1",
        "SELECT 1; SELECT 2",
        "SELECT 1 AS n INTO x",
        "WITH x AS (SELECT 1) INSERT INTO t SELECT * FROM x",
        "SELECT * FROM generate_series(1, 10)",
        "SELECT repeat('x', 10) AS text",
        "WITH RECURSIVE x AS (SELECT 1 AS n UNION ALL SELECT n FROM x) SELECT * FROM x",
        "SELECT nothing",
        '{"base": {}}',
        pytest.param(f"WITH c0 AS (SELECT 1), {DOUBLING} SELECT * FROM c12", id="doubling"),
        pytest.param("SELECT " + "+".join(["1"] * 20_000), id="long chain"),
        pytest.param("SELECT " + "(" * 900 + "1" + ")" * 900, id="deep brackets"),
        pytest.param(" UNION ".join(["SELECT 1, 2"] * 400), id="long union"),
    ],
)
def test_a_view_takes_only_a_bounded_select(admin, ns, query):
    with rejected(codes.INVALID_INPUT):
        create_view(admin, f"{ns}$v", query)
    assert admin.tables(ns) == []


def test_a_view_that_cannot_be_served_is_not_created(admin, ns, tmp_path):
    view, file = f"{ns}$v", tmp_path / "rows.csv"
    file.write_text("n\n1\n")
    with rejected(codes.TABLE_NOT_FOUND):
        create_view(admin, view, f"SELECT * FROM '{file}'")
    for fields in [[("n", pa.string())], [("m", pa.int64())]]:
        with rejected(codes.SCHEMA_MISMATCH):
            create_view(admin, view, "SELECT 1 AS n", pa.schema(fields))
    for kind in ["udtf", "chunker"]:
        with rejected(codes.UNSUPPORTED, "pickled"):
            create_view(admin, view, "SELECT 1 AS n", kind=kind)
    with rejected(codes.UNSUPPORTED, "auto_refresh"):
        create_view(admin, view, "SELECT 1 AS n", auto_refresh=True)
    assert admin.tables(ns) == []


def test_a_failed_refresh_keeps_the_rows_and_its_cause_from_other_readers(admin, ns):
    admin.namespace(f"{ns}$shown", "create")
    source, view = f"{ns}$t", f"{ns}$shown$v"
    admin.create(source, rows([1], agent="1"))
    query = f"SELECT CAST(agent AS int) AS id FROM {ns}.t"
    succeeded(admin, create_view(admin, view, query, with_no_data=False).job_id)
    admin.insert(source, rows([2], agent="secret"))
    job = refresh(admin, view)
    assert "secret" in failed(admin, job, codes.INVALID_INPUT)
    assert failed(admin.with_key(grant(f"{ns}$shown", "reader")), job, codes.INVALID_INPUT) is None
    assert ids(read(admin, view)) == [1]


def test_a_query_is_held_to_its_memory_and_time(serve, directory):
    admin = serve(directory, "--max-job-memory", "4000000", "--max-job-time", "3s", *BRISK).admin
    admin.create("t", MANY)
    query = "SELECT a.id FROM t a, t b ORDER BY a.id + b.id"
    job = create_view(admin, "sorted", query, with_no_data=False).job_id
    assert "--max-job-memory" in failed(admin, job, codes.INVALID_INPUT)
    job = create_view(admin, "endless", ENDLESS, with_no_data=False).job_id
    assert "--max-job-time" in failed(admin, job, codes.INVALID_INPUT)


def test_a_commit_is_described_by_its_uuid_or_version(admin, ns):
    table = f"{ns}$t"
    admin.create(table, rows([1]))
    admin.table(table, "branches/create", name="dev")
    uuid = admin.table(table, "drop_columns", columns=["agent"])["transaction_id"]
    on_branch = admin.table(table, "drop_columns", columns=["id"], branch="dev")["transaction_id"]
    admin.insert(table, rows([2]).drop_columns("agent"))
    reader = admin.with_key(grant(ns, "reader"))
    found = describe(reader, f"{table}${uuid}")
    assert found == describe(reader, f"{table}$2")
    expected = {"uuid": uuid, "version": "2", "read_version": "1", "operation": "Project"}
    assert (found.status, found.properties) == ("Succeeded", expected)
    assert describe(reader, f"{table}${on_branch}").properties["branch"] == "dev"
    for id in [f"{table}$0", f"{table}$9", f"{table}${uuid[::-1]}", f"{ns}$nothing$1", "job-0"]:
        with rejected(codes.TRANSACTION_NOT_FOUND):
            describe(admin, id)
    with rejected(codes.CONFLICT, "Succeeded"):
        transactions(admin).alter_transaction(f"{table}$2", CANCEL)
    with rejected(codes.UNSUPPORTED, "never changes"):
        note = {"setPropertyAction": {"key": "note", "value": "x"}}
        transactions(admin).alter_transaction(f"{table}$2", {"actions": [note]})


def test_the_properties_of_a_job_change_all_together_or_not_at_all(admin, ns):
    job = backfill(admin, computed(admin, f"{ns}$t", twice="id * 2"), "twice")

    def alter(*actions, api=admin):
        return transactions(api).alter_transaction(job, {"actions": list(actions)}).properties

    def put(key, value, mode=None):
        return {"setPropertyAction": {"key": key, "value": value, "mode": mode}}

    def unset(key, mode=None):
        return {"unsetPropertyAction": {"key": key, "mode": mode}}

    alter(put("a", "1"), put("a", "2", "Skip"), put("b", "1"), unset("b"), unset("c"))
    for action, code in [
        (put("a", "3", "Fail"), codes.CONFLICT),
        (unset("c", "Fail"), codes.INVALID_INPUT),
        (put("error", "none"), codes.INVALID_INPUT),
        (put("long", "x" * 5000), codes.INVALID_INPUT),
        ({}, codes.INVALID_INPUT),
    ]:
        with rejected(code):
            alter(put("b", "2"), action)
    with rejected(codes.DENIED):
        alter(put("b", "2"), api=admin.with_key(grant(ns, "reader")))
    properties = succeeded(admin, job)
    assert (properties["a"], "b" in properties) == ("1", False)


def test_queued_jobs_survive_a_restart_unless_canceled_revoked_or_orphaned(serve, root):
    first = serve(root, *IDLE)
    admin = first.admin
    kept, canceled, revoked, dropped = (computed(admin, name, twice="id * 2") for name in "abcd")
    key = admin.call("POST", "/v1/auth/keys", {"name": "k", "grants": [grant("", "writer")]})
    jobs = {table: backfill(admin, table, "twice") for table in [canceled, dropped, kept]}
    jobs[revoked] = backfill(Api(admin.url, key["key"]), revoked, "twice")
    assert describe(admin, jobs[kept]).status == "Queued"
    with rejected(codes.INVALID_INPUT, "Canceled"):
        done = {"actions": [{"setStatusAction": {"status": "Succeeded"}}]}
        transactions(admin).alter_transaction(jobs[kept], done)
    assert transactions(admin).alter_transaction(jobs[canceled], CANCEL).status == "Canceled"
    admin.call("DELETE", f"/v1/auth/keys/{key['id']}")
    admin.table(dropped, "drop")
    first.process.kill()

    admin = serve(root).admin
    succeeded(admin, jobs[kept])
    assert "revoked" in failed(admin, jobs[revoked], codes.UNAUTHENTICATED)
    failed(admin, jobs[dropped], codes.TABLE_NOT_FOUND)
    assert describe(admin, jobs[canceled]).status == "Canceled"
    filled = [admin.count(table, "twice IS NOT NULL") for table in [kept, canceled, revoked]]
    assert filled == [3, 0, 0]


def test_a_job_passes_to_another_replica_when_its_own_dies(serve, directory):
    first = serve(directory, *BRISK)
    first.admin.create("t", MANY)
    job = create_view(first.admin, "v", ENDLESS, with_no_data=False).job_id
    wait_until(lambda: describe(first.admin, job).status == "Running", "the job runs")
    admin = serve(directory, *BRISK).admin
    admin.insert("t", pa.table({"id": [-1]}), mode="overwrite")
    first.process.kill()
    assert succeeded(admin, job)["attempts"] == "2"
    assert ids(read(admin, "v")) == [-1]


def test_replicas_run_each_job_once(serve, directory):
    replicas = [serve(directory).admin for _ in range(2)]
    create_view(replicas[0], "v", "SELECT 1 AS id")
    jobs = [refresh(replicas[n % 2], "v") for n in range(6)]
    results = [succeeded(replicas[0], job) for job in jobs]
    assert [(found["attempts"], found["version"]) for found in results] == [
        ("1", str(version)) for version in range(2, 8)
    ]


def test_canceling_a_running_job_frees_its_place(serve, directory):
    admin = serve(directory, "--max-running-jobs", "1", *BRISK).admin
    admin.create("t", MANY)
    endless = create_view(admin, "v", ENDLESS, with_no_data=False).job_id
    wait_until(lambda: describe(admin, endless).status == "Running", "the job runs")
    waiting = create_view(admin, "w", "SELECT 1 AS id", with_no_data=False).job_id
    assert describe(admin, waiting).status == "Queued"
    transactions(admin).alter_transaction(endless, CANCEL)
    succeeded(admin, waiting)
    assert (describe(admin, endless).status, admin.versions("v")) == ("Canceled", [1])


def test_one_key_cannot_fill_the_queue_and_old_records_go(serve, directory):
    admin = serve(directory, *IDLE, *BRISK, "--max-queued-jobs", "4", "--job-retention", "1s").admin
    table = computed(admin, "t", twice="id * 2")
    job = backfill(admin, table, "twice")
    with refused(codes.THROTTLED, "--max-queued-jobs"):
        admin.table(table, "backfill_column", column="twice")
    waiting = backfill(admin.with_key(grant("", "writer")), table, "twice")
    transactions(admin).alter_transaction(job, CANCEL)
    backfill(admin, table, "twice")

    def ask():
        return admin.send("POST", f"/v1/transaction/{job}/describe")

    wait_until(lambda: ask().status != 200, "the record is pruned")
    assert ApiError(ask()).code == codes.TRANSACTION_NOT_FOUND
    assert describe(admin, waiting).status == "Queued"
