"""Creating and overwriting tables with LanceDB's clients."""

import pyarrow as pa
import pytest

from support import clients
from support.data import SCHEMA, ids, partitioned, rows, unique


@pytest.fixture(params=["namespace", "remote"])
def db(request, admin):
    return clients.connect(admin) if request.param == "namespace" else clients.remote(admin)


@pytest.fixture(params=["plain", "partition"])
def place(request, admin, ns):
    """The namespace and the name of a table that does not exist yet."""
    return (
        ([ns], unique("t")) if request.param == "plain" else ([partitioned(admin)], "tenant.acme")
    )


def stored(admin, namespace, name):
    return clients.dataset(admin, "$".join([*namespace, name])).to_table()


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
