"""Storage that fills up, goes away, loses replies, is damaged or ignores conditions."""

import errno
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from secrets import token_hex

import lance
import pyarrow as pa
import pytest

from support import codes, s3
from support.api import ApiError, grant, refused
from support.data import partition_values, partitioned, rows
from support.faults import Exchange, FaultyStorage
from support.outcomes import OK, at_once, outcome, stored_ids
from support.process import wait_until
from support.roots import Directory

# Far above the server's own timeouts, and far below the minutes for which storage clients retry.
PROMPTLY_SECONDS = 60


@pytest.fixture
def storage(bucket):
    with FaultyStorage(bucket) as running:
        yield running


@pytest.fixture
def small_disk(tmp_path):
    try:
        command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A FULL DISK WAS NOT TESTED: that takes Linux and the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def furnish(api):
    api.namespace("a", "create")
    api.create("a$kept", rows([0]))
    api.create("a$doomed", rows([0]))
    partitioned(api, name="contexts")
    api.insert("contexts", rows([0]))


def changes(api):
    """One change of each kind to a furnished catalog. None depends on another."""
    return {
        "namespace": lambda: api.namespace("b", "create"),
        "partitioned namespace": lambda: partitioned(api, name="more"),
        "declare": lambda: api.table("a$declared", "declare"),
        "create": lambda: api.create("created", rows([1])),
        "insert": lambda: api.insert("a$kept", rows([1])),
        "routed insert": lambda: api.insert("contexts", rows([1])),
        "new partition": lambda: api.insert("contexts", rows([2], "globex")),
        "drop": lambda: api.table("a$doomed", "drop"),
        "key": lambda: api.with_key(grant("a", "reader")),
    }


def require_ready(api):
    reply = api.send("GET", "/readyz")
    if reply.status != 200:
        raise ApiError(reply)


def reads(api):
    return {
        "list": lambda: api.tables("a"),
        "describe": lambda: api.table("a$kept", "describe"),
        "count": lambda: api.count("contexts"),
        "ready": lambda: require_ready(api),
    }


def outcomes(calls):
    pool = ThreadPoolExecutor(len(calls))
    running = {name: pool.submit(outcome, call) for name, call in calls.items()}
    pool.shutdown(wait=False)
    wait_until(lambda: all(f.done() for f in running.values()), "all answer", PROMPTLY_SECONDS)
    return {name: future.result() for name, future in running.items()}


def assert_all_end_in(expected, calls):
    assert {name: got for name, got in outcomes(calls).items() if got not in expected} == {}


def assert_each_change_was_made_once(api):
    assert api.namespaces() == ["a", "b", "contexts", "more"]
    assert (api.tables(), api.tables("a")) == (["created"], ["declared", "kept"])
    assert stored_ids(api, "created") == [1]
    assert stored_ids(api, "a$kept") == [0, 1]
    assert partition_values(api, "contexts") == [("acme",), ("globex",)]
    assert stored_ids(api, "contexts$tenant=acme") == [0, 1]
    assert stored_ids(api, "contexts$tenant=globex") == [2]
    assert len(api.call("GET", "/v1/auth/keys")["keys"]) == 1


def fill(path):
    with path.open("wb", buffering=0) as ballast, pytest.raises(OSError, match="space") as full:  # noqa: PT012
        while True:
            ballast.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC


def test_a_full_disk_fails_changes_serves_reads_and_needs_no_restart(small_disk, serve):
    root = Directory(small_disk / "root")
    api = serve(root).admin
    furnish(api)
    fill(small_disk / "ballast")
    assert_all_end_in({codes.UNAVAILABLE, codes.INTERNAL}, changes(api))
    assert_all_end_in({OK}, reads(api))

    (small_disk / "ballast").unlink()
    assert_all_end_in({OK}, changes(api))
    assert_each_change_was_made_once(api)
    assert_each_change_was_made_once(serve(root).admin)


def test_an_upload_that_fills_the_disk_gives_the_room_back(small_disk, serve):
    api = serve(Directory(small_disk / "root")).admin
    api.create("t", rows([0]))
    too_many = pa.concat_tables(rows([n], token_hex(500_000)) for n in range(12))
    for upload in [partial(api.insert, "t"), partial(api.create, "u")]:
        assert outcome(partial(upload, too_many)) in {codes.UNAVAILABLE, codes.INTERNAL}
    # The unfinished file is deleted in the background.
    wait_until(lambda: shutil.disk_usage(small_disk).free > 1 << 20, "there is room again")
    api.insert("t", rows([1]))
    assert api.tables() == ["t"]
    assert stored_ids(api, "t") == [0, 1]


OUTAGES = {
    "refused": lambda storage: storage.refusing_connections(),
    "503": lambda storage: storage.following(Exchange.fail),
    "black hole": lambda storage: storage.following(Exchange.hang),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_is_reported_promptly_and_needs_no_restart(storage, serve, outage):
    api = serve(storage.root).admin
    furnish(api)
    with OUTAGES[outage](storage):
        assert_all_end_in({codes.UNAVAILABLE, codes.INTERNAL}, changes(api) | reads(api))
        assert api.send("GET", "/healthz").status == 200
    wait_until(lambda: set(outcomes(reads(api)).values()) == {OK}, "reads work again")
    assert_all_end_in({OK}, changes(api))
    assert_each_change_was_made_once(api)


def test_an_outage_of_writes_alone_fails_changes_and_serves_reads(storage, serve):
    api = serve(storage.root).admin
    furnish(api)
    with storage.following(
        lambda sent: sent.forward() if sent.command in {"GET", "HEAD"} else sent.fail()
    ):
        assert_all_end_in({codes.UNAVAILABLE, codes.INTERNAL}, changes(api))
        assert_all_end_in({OK}, reads(api))
    assert_all_end_in({OK}, changes(api))
    assert_each_change_was_made_once(api)


def test_a_write_that_is_applied_and_answered_with_500_counts_once(storage, serve):
    api, seen = serve(storage.root).admin, set()
    furnish(api)

    def misreport_each_first_write(sent):
        if sent.command != "PUT" or sent.target in seen:
            return sent.forward()
        seen.add(sent.target)
        sent.apply_silently()
        return sent.fail(500)

    with storage.following(misreport_each_first_write):
        assert_all_end_in({OK}, changes(api))
    assert_each_change_was_made_once(api)


def test_a_create_of_unknown_outcome_deletes_nothing_that_others_wrote(storage, bucket, serve):
    cut_off, other = serve(storage.root).admin, serve(bucket).admin
    cut_off.namespace("a", "create")
    committed, inserted = threading.Event(), threading.Event()

    def lose_the_manifest_at_its_commit(sent):
        if "/__manifest/" in sent.target and committed.is_set():
            return sent.fail()
        if not sent.is_commit:
            return sent.forward()
        sent.apply_silently()
        committed.set()
        inserted.wait(PROMPTLY_SECONDS)
        return sent.fail()

    def insert_meanwhile():
        assert committed.wait(PROMPTLY_SECONDS)
        try:
            other.insert("a$t", rows([2]))
        finally:
            inserted.set()

    with storage.following(lose_the_manifest_at_its_commit):
        results = at_once([lambda: cut_off.create("a$t", rows([1])), insert_meanwhile])
    assert results == [codes.UNAVAILABLE, OK]
    assert stored_ids(other, "a$t") == [2]


def test_a_drop_that_loses_to_another_does_not_bring_the_table_back(storage, serve):
    winner, loser = serve(storage.root).admin, serve(storage.root).admin
    winner.create("t", rows([1]))
    recording, deleting, checked = threading.Event(), threading.Event(), threading.Event()

    def hold_the_loser_s_record_and_the_winner_s_delete(sent):
        if sent.command == "PUT" and "/deletions/" in sent.target and not recording.is_set():
            recording.set()
            deleting.wait(PROMPTLY_SECONDS)
        elif sent.target.endswith("/t.lance/") and not deleting.is_set():
            deleting.set()
            checked.wait(PROMPTLY_SECONDS)
        sent.forward()

    with (
        storage.following(hold_the_loser_s_record_and_the_winner_s_delete),
        ThreadPoolExecutor(2) as pool,
    ):
        try:
            lost = pool.submit(outcome, lambda: loser.table("t", "drop"))
            assert recording.wait(PROMPTLY_SECONDS)
            won = pool.submit(outcome, lambda: winner.table("t", "drop"))
            assert lost.result() == codes.TABLE_NOT_FOUND
            assert loser.tables() == []
        finally:
            checked.set()
    assert won.result() == OK


def read_file(root, name):
    if isinstance(root, Directory):
        return (root.path / name).read_bytes()
    bucket, key = s3.split(f"{root.uri}/{name}")
    return s3.client(root.storage_options).get_object(Bucket=bucket, Key=key)["Body"].read()


def write_file(root, name, content):
    """Replaces a file of the root, or with None deletes it."""
    if isinstance(root, Directory):
        return (
            (root.path / name).unlink()
            if content is None
            else (root.path / name).write_bytes(content)
        )
    bucket, key = s3.split(f"{root.uri}/{name}")
    client = s3.client(root.storage_options)
    if content is None:
        return client.delete_object(Bucket=bucket, Key=key)
    return client.put_object(Bucket=bucket, Key=key, Body=content)


def latest_file(root, kind):
    """The root manifest's latest version file, or a data file of that version."""
    if kind == "version":
        # These names count down.
        return min(name for name in root.files() if name.startswith("__manifest/_versions/"))
    manifest = lance.dataset(f"{root.uri}/__manifest", storage_options=root.storage_options)
    return f"__manifest/data/{manifest.get_fragments()[0].data_files()[0].path}"


DAMAGE = [
    ("version", lambda content: content[: len(content) // 2]),
    ("version", lambda content: bytes(len(content) - 16) + content[-16:]),
    ("data", lambda content: None),
    ("data", lambda content: b"\xff" * (len(content) - 40) + content[-40:]),
]


def test_a_damaged_manifest_is_named_never_overwritten_and_served_once_restored(root, serve):
    api, writer = serve(root).admin, serve(root).admin
    api.create("t", rows([1]))
    for n, (kind, damage) in enumerate(DAMAGE):
        # The first replica has yet to read this version.
        writer.namespace(f"n{n}", "create")
        name = latest_file(root, kind)
        sound = read_file(root, name)
        write_file(root, name, damage(sound))
        before = root.files()
        for call in [
            api.namespaces,
            lambda: api.namespace("new", "create"),
            lambda: api.table("u", "declare"),
            lambda: api.table("t", "drop"),
        ]:
            with refused(codes.INVALID_STATE, "damaged", name.rsplit("/", 1)[1]):
                call()
        assert api.send("GET", "/readyz").status != 200
        with pytest.raises(RuntimeError, match="damaged"):
            serve(root)
        assert root.files() == before

        write_file(root, name, sound)
        assert api.namespaces() == [f"n{earlier}" for earlier in range(n + 1)]
    api.table("u", "declare")
    assert writer.tables() == ["t", "u"]


def test_a_replica_does_not_commit_on_top_of_its_own_version_once_that_is_damaged(root, serve):
    api = serve(root).admin
    api.namespace("a", "create")
    api.namespace("b", "create")
    name = latest_file(root, "version")
    write_file(root, name, b"damaged")
    with refused(codes.INVALID_STATE, "damaged"):
        api.namespace("c", "create")
    assert latest_file(root, "version") == name
    assert read_file(root, name) == b"damaged"


def test_a_manifest_that_lost_its_versions_is_not_taken_for_an_empty_one(root, serve):
    first = serve(root)
    first.admin.namespace("a", "create")
    first.admin.create("a$t", rows([1]))
    first.stop()
    for name in [name for name in root.files() if name.startswith("__manifest/_versions/")]:
        write_file(root, name, None)
    before = root.files()
    with pytest.raises(RuntimeError, match="damaged"):
        serve(root)
    assert root.files() == before


def test_a_store_that_ignores_conditional_writes_is_read_and_gets_no_commit(storage, bucket, serve):
    furnish(serve(bucket).admin)
    commits = []

    def rule(sent):
        if sent.is_commit:
            commits.append(sent.target)
        sent.drop_header("if-none-match")
        sent.forward()

    with storage.following(rule):
        api = serve(storage.root).admin
        assert_all_end_in({OK}, reads(api))
        with refused(codes.UNSUPPORTED, "conditional writes"):
            api.namespace("b", "create")
        assert_all_end_in({codes.UNSUPPORTED}, changes(api))
        with refused(codes.UNSUPPORTED, "conditional writes"):
            api.table("a$kept", "delete", predicate="id = 0")
    assert commits == []
