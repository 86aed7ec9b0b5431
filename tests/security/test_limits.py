"""Each limit allows what it says, and its refusal names its flag."""

import json

import pyarrow as pa
import pytest

from support import codes
from support.api import arrow_stream, grant, refused
from support.data import WIDE, partitioned, rows, rows_of, unique
from support.roots import Directory
from support.server import Server

LIMITS = {
    "--max-json-bytes": 4096,
    "--max-batch-bytes": 100_000,
    "--max-name-bytes": 32,
    "--max-id-segments": 3,
    "--max-selector-bytes": 8,
    "--max-filter-bytes": 200,
    "--max-filter-depth": 8,
    "--max-partitions": 5,
    "--max-new-partitions": 3,
}
ONE_LONG_TEXT = pa.DictionaryArray.from_arrays(pa.array([0] * 5000, pa.int8()), ["x" * 100_000])


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    flags = [f"{flag}={value}" for flag, value in LIMITS.items()]
    with Server.on(Directory(folder / "root"), folder, *flags) as server:
        yield server.admin


@pytest.fixture
def table(api):
    name = unique("t")
    api.create(name, rows([1]))
    return name


def over(flag):
    return refused(codes.INVALID_INPUT, flag)


def tenants(names):
    return rows_of(*[(name, "bot") for name in names])


@pytest.mark.parametrize("chunked", [False, True])
def test_a_json_body_is_limited(api, chunked):
    def send(size):
        body = json.dumps({}).ljust(size).encode()
        api.call("POST", "/v1/namespace/%24/exists", iter([body]) if chunked else body)

    send(4096)
    with over("--max-json-bytes"):
        send(4097)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_decoded_batch_is_limited_and_a_stream_is_not(api, compression):
    name, zeros = unique("t"), pa.table({"n": [0] * 20_000})
    small_batches = pa.Table.from_batches(zeros.to_batches(1000))
    api.create(name, arrow_stream(small_batches, compression=compression))
    with over("--max-batch-bytes"):
        api.insert(name, arrow_stream(zeros, compression=compression))
    assert api.count(name) == 20_000


def test_a_name_is_limited_in_bytes(api, table):
    api.namespace("é" * 16, "create")
    long = "é" * 16 + "x"
    for call in [
        lambda: api.namespace(long, "create"),
        lambda: api.table(long, "declare"),
        lambda: api.create(long, rows([1])),
        lambda: api.table(table, "rename", new_table_name=long),
    ]:
        with over("--max-name-bytes"):
            call()


def test_an_id_is_limited_in_segments(api, table):
    for id in ["a", "a$b", "a$b$c"]:
        api.namespace(id, "create")
    with over("--max-id-segments"):
        api.namespace("a$b$c$d", "create")
    with over("--max-id-segments"):
        api.table(table, "rename", new_table_name="d", new_namespace_id=["a", "b", "c"])


def test_a_partition_value_is_limited_in_a_selector_and_in_a_row(api):
    name, long = partitioned(api), "x" * 9
    api.insert(name, tenants(["x" * 8]))
    for call in [
        lambda: api.count([name, f"tenant={long}"]),
        lambda: api.count(name, selector={"tenant": long}),
        lambda: api.insert(name, tenants(["short", long])),
    ]:
        with over("--max-selector-bytes"):
            call()
    assert api.count(name) == api.count([name, f"tenant..{'78' * 8}"]) == 1


def test_a_filter_is_limited_in_length(api, table):
    assert api.count(table, "id = 1".ljust(200)) == 1
    with over("--max-filter-bytes"):
        api.count(table, "id = 1".ljust(201))


def test_a_filter_is_limited_in_depth(api, table):
    assert api.count(table, "((id = 1))") == 1
    for deep in ["(" * 20 + "id = 1" + ")" * 20, "NOT " * 20 + "id = 1", "id" + "+1" * 40 + "> 0"]:
        with over("--max-filter-depth"):
            api.count(table, deep)


@pytest.mark.parametrize(
    "deep",
    ["(" * 30_000 + "id = 1" + ")" * 30_000, "NOT " * 15_000 + "true", "1+" * 30_000 + "id > 0"],
    ids=["parentheses", "negations", "sums"],
)
def test_the_deepest_filter_that_fits_the_default_length_leaves_the_server_up(admin, ns, deep):
    admin.create(f"{ns}$t", rows([1]))
    with over("--max-filter-depth"):
        admin.count(f"{ns}$t", deep)
    assert admin.count(f"{ns}$t", "1+" * 100 + "id > 0") == 1


def test_partitions_are_limited_per_request_and_per_namespace(api):
    name = partitioned(api)
    with over("--max-new-partitions"):
        api.insert(name, tenants("abcd"))
    assert api.partitions(name) == []
    api.insert(name, tenants("abc"))
    with over("--max-partitions"):
        api.insert(name, tenants("adef"))
    assert api.count(name) == 3

    api.insert(name, tenants("abcde"))
    with over("--max-partitions"):
        api.table([name, "tenant=f"], "declare")
    api.table([name, "tenant=a"], "drop")
    api.table([name, "tenant=f"], "declare")


@pytest.mark.parametrize(
    "small",
    [pa.table({"tenant": pa.nulls(7_000_000)}), pa.table({"text": ONE_LONG_TEXT})],
    ids=["nulls", "dictionary"],
)
def test_a_batch_is_measured_as_it_will_be_once_filled_in(admin, small):
    name = partitioned(admin, schema=WIDE)
    with refused(codes.INVALID_INPUT, "--max-batch-bytes"):
        admin.insert(name, small)
    assert admin.partitions(name) == []


def test_properties_and_grants_are_bounded(admin, ns):
    with refused(codes.INVALID_INPUT, "64 KiB"):
        admin.table(f"{ns}$t", "declare", properties={"note": "x" * 70_000})
    with refused(codes.INVALID_INPUT, "--max-name-bytes"):
        admin.with_key(grant("x" * 70_000, "reader"))
