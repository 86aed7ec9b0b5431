"""How often stock LanceDB has to ask the server, counted by a proxy between the two."""

import json
import time

import pytest

from support import clients
from support.api import Api, grant
from support.data import partitioned, rows, unique
from support.proxy import Proxy
from support.roots import Bucket

TTL_SECONDS = 10


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as running:
        yield running


def open_partition(admin, proxy):
    contexts = partitioned(admin)
    admin.insert(contexts, rows(range(5)))
    key = admin.with_key(grant(contexts, "writer", tenant="acme")).key
    db = clients.connect(Api(proxy.url, key))
    assert proxy.take_operations() == []
    return db, contexts, db.open_table("tenant=acme", namespace_path=[contexts])


def describes(proxy):
    return proxy.take_operations().count("describe")


def test_opening_a_partition_describes_once_and_using_it_never(server, proxy):
    _, _, table = open_partition(server.admin, proxy)
    assert describes(proxy) == 1
    assert table.count_rows() == 5
    assert table.search([1, 0]).limit(2).to_arrow().num_rows == 2
    assert proxy.take_operations() == []
    table.add(rows([5]))
    operations = proxy.take_operations()
    assert (operations.count("describe"), operations.count("version/create")) == (0, 1)


def test_creating_a_partition_describes_never_and_overwriting_it_once(server, proxy):
    contexts = partitioned(server.admin)
    db = clients.connect(Api(proxy.url, server.admin.key))
    db.create_table("tenant.acme", rows([1]), namespace_path=[contexts])
    assert describes(proxy) == 0
    db.create_table("tenant.acme", rows([2, 3]), mode="overwrite", namespace_path=[contexts])
    assert describes(proxy) == 1
    assert server.admin.count(contexts) == 2


def test_a_plain_table_takes_one_call_to_create_open_or_overwrite(server, proxy):
    db, name = clients.connect(Api(proxy.url, server.admin.key)), unique("t")
    db.create_table(name, rows([1]))
    assert proxy.take_operations() == ["declare"]
    table = db.open_table(name)
    assert proxy.take_operations() == ["describe"]
    table.add(rows([2]))
    assert table.search([1, 0]).to_arrow().num_rows == 2
    assert proxy.take_operations() == []
    db.create_table(name, rows([3]), mode="overwrite")
    assert proxy.take_operations() == ["describe"]


def with_early_expiry(path, body):
    """STS gives no less than 15 minutes, so tell the client that its credentials end sooner."""
    if not path.endswith("/describe"):
        return body
    reply = json.loads(body)
    assert int(reply["storage_options"]["expires_at_millis"]) / 1000 > time.time() + TTL_SECONDS
    reply["storage_options"] |= {
        "expires_at_millis": str(int((time.time() + TTL_SECONDS) * 1000)),
        "refresh_offset_millis": "1000",
    }
    return json.dumps(reply).encode()


def test_the_first_read_or_write_after_expiry_describes_once_more(serve, root):
    if isinstance(root, Bucket):
        server, rewrite = serve(root, *root.sts_flags), with_early_expiry
    else:
        server, rewrite = serve(root, "--credential-ttl", f"{TTL_SECONDS}s"), None
    with Proxy(server.url, rewrite) as reading, Proxy(server.url, rewrite) as writing:
        _, _, read = open_partition(server.admin, reading)
        _, contexts, written = open_partition(server.admin, writing)
        assert (describes(reading), describes(writing)) == (1, 1)
        time.sleep(TTL_SECONDS + 0.5)

        assert read.search([1, 0]).limit(2).to_arrow().num_rows == 2
        assert describes(reading) == 1
        assert read.to_arrow().num_rows == 5
        assert describes(reading) == 0

        written.add(rows([5]))
        assert describes(writing) == 1
        written.add(rows([6]))
        assert describes(writing) == 0
        assert server.admin.count(contexts) == 7
