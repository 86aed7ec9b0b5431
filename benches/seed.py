"""Catalogs of any size, written by pylance as a stock writer would leave them."""

import functools
import zlib

import lance
import pyarrow as pa

from support.roots import Root

NAMESPACE = "acme"

_PRIMARY_KEY = {"lance-schema:unenforced-primary-key:position": "0"}
_SCHEMA = pa.schema(
    [
        pa.field("object_id", pa.string(), nullable=False, metadata=_PRIMARY_KEY),
        pa.field("object_type", pa.string(), nullable=False),
        pa.field("location", pa.string()),
        pa.field("metadata", pa.string()),
        pa.field("base_objects", pa.list_(pa.field("object_id", pa.string()))),
    ]
)


def digits(number: int) -> str:
    """What tells one table's name from the others. Neighbouring numbers sort far apart."""
    return f"{number * 61_803_399 % 100_000_000:08d}"


@functools.cache
def _rows(size: int) -> pa.Table:
    ids = [f"{NAMESPACE}$t{digits(number)}" for number in range(size)]
    locations = [f"{zlib.crc32(id.encode()):08x}_{id}" for id in ids]
    nothing = pa.nulls(size + 1)
    columns = [[NAMESPACE, *ids], ["namespace"] + ["table"] * size, [None, *locations]]
    return pa.table([*columns, nothing, nothing], names=_SCHEMA.names).cast(_SCHEMA)


def write_catalog(root: Root, size: int) -> None:
    """Gives an empty root one namespace with `size` tables, which have rows but no files."""
    lance.write_dataset(_rows(size), f"{root.uri}/__manifest", storage_options=root.storage_options)
