"""Listing tables page by page with LanceDB's clients."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import clients

FIFTEEN = [f"t{n:02}" for n in range(15)]


@pytest.fixture(params=["namespace", "remote"])
def db(request, admin):
    return clients.connect(admin) if request.param == "namespace" else clients.remote(admin)


@pytest.fixture
def fifteen(admin, ns):
    with ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda name: admin.table([ns, name], "declare"), FIFTEEN))
    return [ns]


def pages(db, namespace):
    token = None
    while True:
        page = db.list_tables(namespace, page_token=token, limit=5)
        yield page.tables
        if not (token := page.page_token):
            return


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
