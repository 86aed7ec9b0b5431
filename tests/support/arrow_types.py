"""Every kind of Arrow type, with values that carry a marker wherever they are wide enough."""

import random
import struct
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import lance
import pyarrow as pa


@dataclass(frozen=True)
class Kind:
    """A type, and how to draw a value of it for a marker of 8 ASCII characters."""

    type: pa.DataType
    draw: Callable[[str, random.Random], Any]

    def value(self, marker: str, rng: random.Random) -> Any:
        return None if rng.random() < 0.15 else self.draw(marker, rng)


def _text(marker: str, rng: random.Random) -> str:
    # A view holds a short value in itself, and a long one in a buffer.
    return marker + rng.choice(["", "!", " in a value of some length"])


def _bytes(marker: str, rng: random.Random) -> bytes:
    return _text(marker, rng).encode()


def _integer(marker: str, _: random.Random) -> int:
    return int.from_bytes(marker.encode(), "little")


def _small(_: str, rng: random.Random) -> int:
    return rng.randrange(100)


_WHOLE = ["int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "date32"]
_UNITS = ["s", "ms", "us", "ns"]
PLAIN = [
    *(Kind(it, _text) for it in [pa.string(), pa.large_string(), pa.string_view()]),
    *(Kind(it, _bytes) for it in [pa.binary(), pa.large_binary(), pa.binary_view()]),
    Kind(pa.binary(8), lambda marker, _: marker.encode()),
    *(Kind(it, _integer) for it in [pa.int64(), pa.uint64()]),
    Kind(pa.float64(), lambda marker, _: struct.unpack("<d", marker.encode())[0]),
    *(
        Kind(it, lambda marker, rng: Decimal(_integer(marker, rng)))
        for it in [pa.decimal128(30, 0), pa.decimal256(50, 0)]
    ),
    *(Kind(pa.type_for_alias(name), _small) for name in _WHOLE),
    Kind(pa.float16(), lambda _, rng: float(rng.randrange(100))),
    Kind(pa.date64(), lambda _, rng: rng.randrange(100) * 86_400_000),
    *(Kind(it, _small) for it in [pa.time32("s"), pa.time64("us"), pa.duration("ms")]),
    *(Kind(pa.timestamp(unit), _small) for unit in _UNITS[:2]),
    Kind(pa.timestamp("us", "Europe/Paris"), _small),
    Kind(pa.bool_(), lambda _, rng: rng.random() < 0.5),
    Kind(pa.null(), lambda *_: None),
]
DICTIONARIES = [
    Kind(pa.dictionary(keys, values), draw)
    for keys, values, draw in [
        (pa.int8(), pa.string(), _text),
        (pa.int32(), pa.string(), _text),
        (pa.uint16(), pa.large_string(), _text),
        (pa.int16(), pa.binary(), _bytes),
        (pa.int32(), pa.int64(), _integer),
    ]
]
RARE = [
    Kind(pa.decimal32(5, 0), lambda _, rng: Decimal(rng.randrange(100))),
    Kind(pa.decimal64(12, 0), lambda _, rng: Decimal(rng.randrange(100))),
    Kind(pa.month_day_nano_interval(), lambda _, rng: (rng.randrange(12), 1, 0)),
    Kind(pa.run_end_encoded(pa.int32(), pa.string()), _text),
]
LEAVES = PLAIN + DICTIONARIES + RARE


def _lists(make: Callable[[pa.DataType], pa.DataType]) -> Callable[[Kind], Kind]:
    return lambda item: Kind(
        make(item.type),
        lambda marker, rng: [item.value(marker, rng) for _ in range(rng.randrange(3))],
    )


def _pair(item: Kind) -> Kind:
    return Kind(
        pa.list_(item.type, 2), lambda marker, rng: [item.draw(marker, rng) for _ in range(2)]
    )


def _struct(item: Kind) -> Kind:
    return Kind(
        pa.struct({"inner": item.type, "n": pa.int32()}),
        lambda marker, rng: {"inner": item.value(marker, rng), "n": rng.randrange(9)},
    )


def _map(item: Kind) -> Kind:
    return Kind(
        pa.map_(pa.string(), item.type), lambda marker, rng: [(marker, item.value(marker, rng))]
    )


NESTINGS = [_lists(pa.list_), _lists(pa.large_list), _pair, _struct, _map, _lists(pa.list_view)]

BLOB = Kind(lance.blob_field("blob").type, _bytes)
OLDER_BLOB = Kind(pa.large_binary(), _bytes)


def field_of(name: str, kind: Kind) -> pa.Field:
    if kind is BLOB:
        return lance.blob_field(name)
    marker = {"lance-encoding:blob": "true"} if kind is OLDER_BLOB else None
    return pa.field(name, kind.type, metadata=marker)


def array_of(values: list[Any], kind: Kind) -> pa.Array:
    return lance.blob_array(values) if kind is BLOB else pa.array(values, kind.type)
