"""A request pays for the partitions that it touches, and answers as if it had seen all."""

import base64
import random

import pyarrow as pa
import pytest

from support import clients
from support.api import grant, path_id
from support.data import SCHEMA, ids, partitioned, rows_of
from support.metrics import metric

TENANTS = 400
VALUES = [None, "", "a", "a-", "a.b", "a b", "-", ".", "..null", "A", "é", "_", "b", "10", "9"]


@pytest.fixture
def quiet(serve, directory):
    return serve(directory, "--upkeep-interval=0s").admin


def fill(admin, count=TENANTS):
    """Row n is tenant n's only one, and the nearer to the origin the lower n is."""
    name = partitioned(admin)
    admin.insert(name, rows_of(*((f"t{n * 37 % count}", "bot") for n in range(count))))
    return name


def opened_by(admin, call):
    """Each partition that is opened has its versions listed."""
    before = metric(admin, "storage_requests_total", method="list")
    call()
    return metric(admin, "storage_requests_total", method="list") - before


def test_a_limit_and_a_list_of_values_open_few_partitions(quiet):
    name = fill(quiet)
    assert opened_by(quiet, lambda: quiet.count(name)) >= TENANTS
    assert opened_by(quiet, lambda: quiet.query(name, k=1)) < 20
    assert opened_by(quiet, lambda: quiet.query(name, k=1, filter="id >= 0")) < 100
    assert opened_by(quiet, lambda: quiet.count(name, "tenant IN ('t1', 't2', 't3', 't4')")) < 20


def test_a_limited_scan_has_all_the_rows_that_it_asks_for(quiet):
    name = fill(quiet)
    assert ids(quiet.query(name, k=50, filter="id % 40 = 1")) == list(range(1, TENANTS, 40))
    pages = [quiet.query(name, k=70, offset=at, filter="id % 2 = 0") for at in (0, 70, 140)]
    assert ids(pa.concat_tables(pages)) == list(range(0, TENANTS, 2))
    assert quiet.count(name, "tenant IN ('t1', 't1', 'nobody', NULL) OR tenant = 't2'") == 2


def test_a_search_finds_the_nearest_rows_of_all_partitions(quiet):
    name = fill(quiet)
    nearest = quiet.query(name, vector=[200.2, 0], k=4, offset=1)
    assert nearest["id"].to_pylist() == [201, 199, 202, 198]
    even = {"filter": "id % 2 = 0", "vector": [200.2, 0], "k": 3}
    assert quiet.query(name, prefilter=True, **even)["id"].to_pylist() == [200, 202, 198]
    assert quiet.query(name, prefilter=False, **even)["id"].to_pylist() == [200]


def test_the_metric_of_the_last_partitions_index_holds_for_the_first_ones_too(quiet):
    name = fill(quiet)
    weak = [{"id": -1, "tenant": "zz", "vector": [0.001 * n, 1]} for n in range(300)]
    quiet.insert(name, pa.Table.from_pylist(weak, SCHEMA))
    index = {"column": "vector", "index_type": "IVF_FLAT", "distance_type": "dot"}
    quiet.table(f"{name}$tenant=zz", "create_index", **index)
    found = quiet.query(name, vector=[1, 0], k=5)["id"].to_pylist()
    assert found == list(range(TENANTS - 1, TENANTS - 6, -1))


def paged(api, id, limit):
    names, token = [], None
    while True:
        page = api.partition(id, "list", limit=limit, page_token=token)
        names += ["$".join(it["table_id"]) for it in page["partitions"]]
        if not (token := page["page_token"]):
            return names


@pytest.mark.parametrize("seed", range(3))
def test_pages_of_any_size_list_each_partition_once_in_the_order_of_names(quiet, seed):
    rng = random.Random(seed)
    name = partitioned(quiet, rng.choice(["tenant, agent", "agent, tenant"]))
    first = {(rng.choice(VALUES), rng.choice(VALUES)) for _ in range(40)}
    quiet.insert(name, rows_of(*first))
    count = len(first)
    if seed:
        quiet.partition(name, "evolve", partition_by="tenant, id")
        quiet.insert(name, rows_of(*((rng.choice(VALUES[:3]), "bot") for _ in range(12))))
        count += 12

    whole = paged(quiet, name, 1000)
    assert whole == sorted(set(whole))
    assert len(whole) == count
    tops = sorted({it.split("$")[-2] for it in whole})
    for limit in (1, 3, 7):
        assert paged(quiet, name, limit) == whole
        assert [it for it in quiet.all_tables(limit=limit) if it.startswith(name)] == whole
        assert quiet.namespaces(name, limit=limit) == tops
    for top in tops:
        below = sorted({it.split("$")[-1] for it in whole if it.split("$")[-2] == top})
        assert quiet.tables(f"{name}${top}", limit=2) == below


@pytest.mark.parametrize("key", ["tenant.t1!", "tenant.t1 ", "tenant.t1$x", "tenant.t1#$"])
def test_a_page_token_that_no_list_gave_still_ends(quiet, key):
    name = fill(quiet, 4)
    token = base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
    assert quiet.tables(name, page_token=token) == ["tenant.t2", "tenant.t3"]


def test_a_key_for_several_tenants_lists_and_counts_only_those(quiet):
    name = fill(quiet, 20)
    several = quiet.with_key(*(grant(name, "reader", tenant=it) for it in ("t9", "t10", "gone")))
    assert paged(several, name, 1) == [f"{name}$tenant.t10", f"{name}$tenant.t9"]
    assert several.count(name) == 2


def test_a_delete_across_many_partitions_is_repeated_as_nothing(quiet):
    name = fill(quiet, 100)
    path, body = f"/v1/table/{path_id(name)}/delete", {"predicate": "id % 10 = 3"}
    first = quiet.send("POST", path, body, {"idempotency-key": "k"}).json()
    quiet.insert(name, rows_of(*[("late", "bot")] * 4))
    assert quiet.send("POST", path, body, {"idempotency-key": "k"}).json() == first
    assert quiet.count(name) == 94
    assert clients.dataset(quiet, f"{name}$tenant=late").count_rows() == 4
