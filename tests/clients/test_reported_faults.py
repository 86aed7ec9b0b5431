"""Faults that users have reported against other servers of the spec, as those users met them."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from support import clients
from support.data import SCHEMA, ids, partitioned, rows, unique

FIFTEEN = [f"t{n:02}" for n in range(15)]


@pytest.fixture(params=["namespace", "remote"])
def db(request, admin):
    return clients.connect(admin) if request.param == "namespace" else clients.remote(admin)


@pytest.fixture
def fifteen(admin, ns):
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: admin.table([ns, name], "declare"), FIFTEEN))
    return [ns]


@pytest.fixture(params=["plain", "partition"])
def place(request, admin, ns):
    """The namespace and the name of a table that does not exist yet."""
    return (
        ([ns], unique("t")) if request.param == "plain" else ([partitioned(admin)], "tenant.acme")
    )


def pages(db, namespace):
    token = None
    while True:
        page = db.list_tables(namespace, page_token=token, limit=5)
        yield page.tables
        if not (token := page.page_token):
            return


def stored(admin, namespace, name):
    return clients.dataset(admin, "$".join([*namespace, name])).to_table()


def test_paging_15_tables_by_5_gives_all_15(db, fifteen):
    assert list(pages(db, fifteen)) == [FIFTEEN[:5], FIFTEEN[5:10], FIFTEEN[10:]]


def test_paging_gives_each_table_once_while_tables_are_being_created(admin, db, fifteen):
    listed, numbers = [], itertools.count()
    with ThreadPoolExecutor(3) as pool:
        for page in pages(db, fifteen):
            listed += page
            # One lands before the next page, ahead of all listed so far; two race with that page.
            admin.table([*fifteen, f"a{next(numbers)}"], "declare")
            for stem in (page[0], "t07"):
                pool.submit(admin.table, [*fifteen, f"{stem}_{next(numbers)}"], "declare")
    assert [name for name in listed if name in FIFTEEN] == FIFTEEN
    assert listed == sorted(set(listed))
    assert len(admin.tables(fifteen)) == 15 + next(numbers)


@pytest.mark.parametrize("mode", ["create", "overwrite"])
def test_a_create_that_failed_after_its_declare_can_be_retried(admin, db, place, mode):
    namespace, name = place

    def breaking():
        yield from rows([1]).to_batches()
        raise OSError("the source broke")

    source = pa.RecordBatchReader.from_batches(SCHEMA, breaking())
    with pytest.raises(Exception, match="the source broke"):
        clients.connect(admin).create_table(name, source, namespace_path=namespace)
    assert admin.table([*namespace, name], "describe", check_declared=True)["is_only_declared"]

    db.create_table(name, rows([2, 3]), mode=mode, namespace_path=namespace)
    assert stored(admin, namespace, name) == rows([2, 3])


def test_create_table_keeps_the_rows_sent_with_it(admin, place):
    namespace, name = place
    batches = pa.concat_tables([rows([1, 2]), rows([]), rows([3])])
    db = clients.remote(admin)
    assert db.create_table(name, batches, namespace_path=namespace).count_rows() == 3
    assert stored(admin, namespace, name) == rows([1, 2, 3])


def test_overwrite_works_on_an_absent_table_and_on_a_present_one(admin, db, place):
    namespace, name = place
    for sent in ([1, 2], [3]):
        table = db.create_table(name, rows(sent), mode="overwrite", namespace_path=namespace)
        assert table.count_rows() == len(sent)
        assert ids(stored(admin, namespace, name)) == sent
    assert admin.tables(namespace) == [name]
