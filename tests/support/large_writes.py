"""Many tenants at once send the largest bodies that the default limits allow."""

import json
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
import urllib3
from botocore.exceptions import BotoCoreError, ClientError

from support import contexts, s3
from support.api import ARROW_STREAM, Api, arrow_stream, grant
from support.data import partitioned

CLIENTS = 32
# Of resident memory, which is what the limit of a container counts.
MEMORY_CAP_MIB = 2 * 10**9 >> 20
MAX_JSON_BYTES, MAX_BATCH_BYTES, MAX_PUT_BYTES = 16 << 20, 256 << 20, 128 << 20
# Bytes of text in a record or a row.
TINY, LONG = 1, 4000
SCHEMA = pa.schema({"id": pa.int64(), "tenant": pa.string(), "text": pa.string()})
# A server that refuses a request before its end closes the connection under the sender.
HUNG_UP = 0
_POOL = urllib3.PoolManager(maxsize=CLIENTS, retries=False, timeout=600)


@cache
def records(text_bytes: int) -> bytes:
    def record(n: int) -> str:
        return json.dumps({"text": "a" * text_bytes, "external_id": f"{n:07}"})

    count = (MAX_JSON_BYTES - 200) // (len(record(0)) + 1)
    return f'{{"records":[{",".join(map(record, range(count)))}]}}'.encode()


@cache
def batch(text_bytes: int) -> bytes:
    """Compressed, so that its size shows only once it has arrived."""
    count = (MAX_BATCH_BYTES - (1 << 20)) // (text_bytes + 28)
    ids = pc.cumulative_sum(pa.repeat(1, count))
    table = pa.table(
        [ids, pa.nulls(count, pa.string()), pa.repeat("a" * text_bytes, count)], SCHEMA
    )
    return arrow_stream(table, compression="zstd")


def _post(api: Api, path: str, body: bytes, kind: str = "application/json") -> int:
    headers = {"x-api-key": api.key or "", "content-type": kind}
    headers["accept"] = "application/json, text/event-stream"
    try:
        return _POOL.request("POST", api.url + path, body=body, headers=headers).status
    except urllib3.exceptions.ProtocolError:
        return HUNG_UP


def _remember(api: Api) -> int:
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"remember","arguments":'
    return _post(api, "/mcp?namespace=memory", call + records(TINY) + b"}}")


def _update(api: Api) -> int:
    updates = b",".join([b'["id","1"]'] * (MAX_JSON_BYTES // 11 - 2))
    return _post(api, "/v1/table/rows/update", b'{"updates":[%b]}' % updates)


@cache
def _file() -> bytes:
    return bytes(MAX_PUT_BYTES)


def _put(api: Api) -> int:
    vended = api.table("rows", "describe")
    bucket, prefix = s3.split(vended["location"])
    gateway = s3.client(vended["storage_options"])
    try:
        key = f"{prefix}/data/{time.time_ns()}"
        reply = gateway.put_object(Bucket=bucket, Key=key, Body=_file(), IfNoneMatch="*")
    except ClientError as refusal:
        return refusal.response["ResponseMetadata"]["HTTPStatusCode"]
    except BotoCoreError:
        return HUNG_UP
    return reply["ResponseMetadata"]["HTTPStatusCode"]


def _upload(operation: str, text_bytes: int) -> Callable[[Api], int]:
    return lambda api: _post(api, f"/v1/table/rows/{operation}", batch(text_bytes), ARROW_STREAM)


_MERGE = "merge_insert?on=id&when_matched_update_all=true&when_not_matched_insert_all=true"
WRITES: dict[str, Callable[[Api], int]] = {
    "add, tiny records": lambda api: _post(api, "/v1/context/memory/add", records(TINY)),
    "add": lambda api: _post(api, "/v1/context/memory/add", records(LONG)),
    "upsert": lambda api: _post(api, "/v1/context/memory/upsert", records(LONG)),
    "remember": _remember,
    "update": _update,
    "create": _upload("create?mode=overwrite", LONG),
    "insert": _upload("insert", LONG),
    "insert, tiny rows": _upload("insert", TINY),
    "merge": _upload(_MERGE, LONG),
    "merge, tiny rows": _upload(_MERGE, TINY),
    "gateway put": _put,
}


@dataclass(frozen=True)
class Outcome:
    statuses: Counter[int]
    # How long each write and read of the tenant beside them took, in seconds.
    served: list[float]


class Crowd:
    """Tenants with a key and a partition each."""

    def __init__(self, admin: Api) -> None:
        contexts.create(admin, name="memory")
        partitioned(admin, schema=SCHEMA, name="rows")
        tenants = [f"t{n}" for n in range(CLIENTS + 1)]
        admin.insert("rows", pa.table({"tenant": tenants}))
        *self.loud, self.calm = (
            admin.with_key(*(grant(name, "writer", tenant=it) for name in ["memory", "rows"]))
            for it in tenants
        )

    def send(self, names: Sequence[str]) -> Outcome:
        """Shares these writes out among the clients. Fails if the calm tenant is not served."""
        memory, served = contexts.Memory(self.calm, "memory"), []
        for text_bytes in (TINY, LONG):
            records(text_bytes)
            batch(text_bytes)
        with ThreadPoolExecutor(CLIENTS) as pool:
            writes = [WRITES[names[n % len(names)]] for n in range(CLIENTS)]
            sent = [pool.submit(write, api) for write, api in zip(writes, self.loud, strict=True)]
            while wait(sent, timeout=0.2).not_done:
                began = time.monotonic()
                (id,) = memory.add({"text": "calm " * 20_000})
                assert memory.call("get", id=id)["record"]["id"] == id
                served.append(time.monotonic() - began)
        return Outcome(Counter(reply.result() for reply in sent), served)
