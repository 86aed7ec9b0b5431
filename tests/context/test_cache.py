"""The bounds of the cache, and records that it does not take."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from support import codes, contexts
from support.api import refused
from support.contexts import Memory
from support.metrics import metric
from support.process import wait_until
from support.roots import files_holding, files_of

DIMENSIONS = 64
MIB = 1 << 20


def records(count, seed=0):
    rng = random.Random(seed)
    vectors = [[rng.random() for _ in range(DIMENSIONS)] for _ in range(count)]
    return [{"text": f"note {n}", "embedding": vector} for n, vector in enumerate(vectors)]


def test_ten_times_the_tenants_that_fit_stay_within_the_bound(serve, directory):
    admin = serve(directory, f"--cache-memory={MIB}", "--upkeep-interval=0s").admin
    space = contexts.create(admin, dimensions=DIMENSIONS)
    stored = {f"t{n}": records(200, n) for n in range(90)}
    for tenant, own in stored.items():
        Memory(admin, f"{space}$tenant={tenant}").add(*own)
    for tenant, own in stored.items():
        memory = Memory(admin, f"{space}$tenant={tenant}")
        assert memory.found("search", query=own[7]["embedding"], limit=1) == ["note 7"]
        assert 0 < metric(admin, "cache_bytes") <= MIB
    assert metric(admin, "cache_lookups_total", cache="rows", outcome="miss") == len(stored)


def test_a_partition_above_its_share_is_read_from_storage(serve, directory):
    admin = serve(directory, f"--cache-memory={MIB}").admin
    memory = Memory(admin, f"{contexts.create(admin, dimensions=DIMENSIONS)}$tenant=acme")
    stored = records(600)
    memory.add(*stored)
    assert memory.found("search", query=stored[7]["embedding"], limit=1) == ["note 7"]
    assert metric(admin, "cache_lookups_total", cache="rows") == 0


def test_rows_that_swell_when_they_are_decoded_are_not_kept(serve, directory):
    admin = serve(directory, f"--cache-memory={16 * MIB}").admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    ids = memory.add(*[{"text": "a " * 500_000}] * 6)
    for _ in range(2):
        assert len(memory.call("get", id=ids[3])["record"]["text_payload"]) == 1_000_000
    assert metric(admin, "cache_lookups_total", cache="rows", outcome="hit") == 1
    assert metric(admin, "cache_bytes") < 4 * MIB


def test_too_many_different_words_are_searched_without_a_list(serve, directory):
    admin = serve(directory, f"--cache-memory={8 * MIB}").admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    texts = [" ".join(f"w{row}x{n}" for n in range(1000)) for row in range(30)]
    memory.add(*[{"text": text} for text in texts])
    assert memory.found("retrieve", text="w7x7") == [texts[7]]
    assert metric(admin, "cache_lookups_total", cache="words") == 1
    assert 0 < metric(admin, "cache_bytes") < 2 * MIB


def test_hits_in_many_files_count_for_their_rows_alone(serve, directory):
    admin = serve(directory, f"--max-query-memory={MIB}", "--upkeep-interval=0s").admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    for start in range(2):
        memory.add(*[{"text": str(n), "embedding": [n, 0]} for n in range(start, 100, 2)])
    assert memory.found("search", query=[0, 0], limit=100) == [str(n) for n in range(100)]


def test_a_cached_record_expires_on_time(admin):
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    due = datetime.now(UTC) + timedelta(seconds=2)
    memory.add({"text": "brief", "expires_at": due.isoformat()}, {"text": "lasting"})
    wait_until(lambda: memory.texts() == ["lasting"], "the record is hidden")
    assert datetime.now(UTC) >= due
    assert memory.texts(include_expired=True) == ["brief", "lasting"]


def test_indexed_words_are_ranked_as_the_index_ranks_them(serve, directory):
    cached, planned = serve(directory).admin, serve(directory, "--cache-memory=0").admin
    id = f"{contexts.create(cached)}$tenant=acme"
    rare = [{"text": "Refunds " * n + "take days"} for n in range(1, 6)]
    Memory(cached, id).add(*rare, *[{"text": f"note {n}"} for n in range(1000)])
    cached.table(id, "optimize")
    assert "text_payload_idx" in str(cached.table(id, "index/list"))
    best_first = [record["text"] for record in reversed(rare)]
    for api in [cached, planned]:
        assert Memory(api, id).found("retrieve", text="refund") == best_first
    assert metric(cached, "cache_lookups_total", cache="words") > 0


@pytest.mark.parametrize("size", [0, 1])
def test_indexing_and_erasure_need_no_room_in_the_cache(serve, directory, size):
    admin = serve(directory, f"--cache-memory={size}", "--upkeep-interval=0s").admin
    memory = Memory(admin, f"{contexts.create(admin)}$tenant=acme")
    (secret,) = memory.add({"text": "zqsecret"})
    memory.add(*[{"text": f"note {n}"} for n in range(1000)])
    admin.table(memory.id, "optimize")
    (late,) = memory.add({"text": "late"})
    admin.table(memory.id, "optimize")
    memory.call("forget", ids=[secret], purge=True)
    assert files_holding(directory, "zqsecret") == []
    assert admin.table(memory.id, "index/id_idx/stats")["num_indexed_rows"] == 1001
    assert memory.call("get", id=late)["record"]["text_payload"] == "late"
    assert memory.found("retrieve", text="777") == ["note 777"]


@pytest.mark.parametrize("harm", ["missing", "junk"])
def test_a_bad_file_that_is_not_cached_yet_names_its_partition(serve, directory, harm):
    admin = serve(directory, "--upkeep-interval=0s").admin
    space = contexts.create(admin)
    Memory(admin, f"{space}$tenant=acme").add({"text": "lost"})
    location = admin.partitions(space)[0]["location"]
    Memory(admin, f"{space}$tenant=globex").add({"text": "kept"})
    (name,) = [name for name in files_of(directory, location) if name.startswith("data/")]
    (file,) = directory.path.rglob(name)
    if harm == "missing":
        file.unlink()
    else:
        file.write_bytes(b"j" * file.stat().st_size)
    with refused(codes.INVALID_STATE, "tenant.acme"):
        Memory(admin, space).texts()
    assert Memory(admin, space).texts(skip_damaged=True) == ["kept"]
