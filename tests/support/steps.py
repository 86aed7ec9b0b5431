"""Random requests for the differential test, and their answers in a form that can be compared.

Names come from small pools, so that requests meet what earlier ones made or removed. Vectors are
never equal and ids never repeat, so that a search or a merge has one right answer.
"""

import itertools
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from support.api import Api, Json, path_id

SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("n", pa.int32()),
        ("text", pa.string()),
        ("vector", pa.list_(pa.float32(), 2)),
    ]
)
WORDS = ["red", "green", "blue", "fox", "owl", "bee"]
NAMESPACES = ["a", "b", "a$c"]
TABLES = ["t", "u", "a$t", "a$c$t", "b$t"]
TAGS = ["old", "new"]
ADDED_COLUMNS = ["x", "y"]
INDEXES = {"id": "BTREE", "n": "BITMAP", "text": "FTS", "vector": "IVF_FLAT"}

# Paths, random ids, sizes and times, on which no two servers agree.
UNCOMPARED = {
    *("location", "table_uri", "storage_options", "manifest_path", "transaction_id", "index_uuid"),
    *("e_tag", "manifest_size", "manifestSize", "size_bytes", "total_bytes"),
    *("timestamp_millis", "created_at", "createAt"),
}


@dataclass(frozen=True)
class Step:
    """One request. `operation` is its path after the id; `rows` makes it an upload."""

    kind: str
    id: str
    operation: str
    fields: Json = field(default_factory=dict)
    rows: pa.Table | None = None

    def __str__(self) -> str:
        rows = "" if self.rows is None else f" with ids {self.rows['id'].to_pylist()}"
        return f"{self.kind}/{self.id}/{self.operation} {self.fields}{rows}"

    def answer(self, api: Api) -> Any:
        path = f"/v1/{self.kind}/{path_id(self.id)}/{self.operation}"
        if self.kind == "namespace" and self.operation.endswith("list"):
            reply = api.send("GET", path, **self.fields)
        elif self.rows is not None or self.operation in ("version/list", "tags/list"):
            reply = api.send("POST", path, self.rows, **self.fields)
        else:
            reply = api.send("POST", path, self.fields)
        if reply.status >= 300:
            return Refusal(reply.json()["code"], reply.json()["error"])
        if self.operation == "query":
            return self._found(pa.ipc.open_file(reply.data).read_all())
        return _compared(reply.json()) if reply.data else {}

    def _found(self, table: pa.Table) -> Json:
        types = {column.name: str(column.type) for column in table.schema}
        rows = _compared(table.to_pylist())
        if self.fields["vector"]:
            return {"types": types, "rows": rows}
        # The order of a scan is not defined, so neither are the rows that a limit keeps.
        if self.fields["k"]:
            return {"types": types, "count": len(rows)}
        return {"types": types, "rows": sorted(rows, key=lambda row: repr(sorted(row.items())))}


@dataclass(frozen=True)
class Refusal:
    code: int
    message: str = field(default="", compare=False)


def _compared(value: Any) -> Any:
    if isinstance(value, dict):
        if "index_details" in value:
            value = value | {"index_details": json.loads(value["index_details"])}
        kept = {name: _compared(item) for name, item in value.items() if name not in UNCOMPARED}
        return {name: item for name, item in kept.items() if item not in (None, {})}
    if isinstance(value, list):
        return [_compared(item) for item in value]
    return round(value, 4) if isinstance(value, float) else value


Request = tuple[str, Json] | tuple[str, Json, pa.Table]


class Steps:
    """An endless sequence that depends on its seed alone."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.ids = itertools.count()
        self.given: dict[str, list[int]] = {table: [] for table in TABLES}

    def __iter__(self) -> Iterator[Step]:
        for namespace in NAMESPACES:
            yield Step("namespace", namespace, "create")
        weights: dict[Callable[[str], Request], int] = {
            self.lifecycle: 2,
            self.write: 5,
            self.read: 6,
            self.columns: 2,
            self.indexes: 3,
            self.history: 4,
        }
        while True:
            # A run of steps stays with one table, so that it builds up indexes and a history.
            table = self.pick(*TABLES)
            mode = self.pick("exist_ok", "exist_ok", "overwrite", None)
            if self.pick(True, False, False):
                yield Step("table", table, "declare")
                yield Step("table", table, "insert", {}, self.rows(table, 2))
            yield Step("table", table, "create", self.some(mode=mode), self.rows(table, 8))
            for topic in self.random.choices(list(weights), list(weights.values()), k=30):
                yield Step("table", table, *topic(table))
            yield Step("table", table, "query", {"k": 0, "vector": {}})
            for _ in range(5):
                yield self.catalog()

    def pick(self, *choices: Any) -> Any:
        return self.random.choice(choices)

    def rarely(self, rare: Any, usual: Any = None) -> Any:
        return rare if self.random.random() < 0.12 else usual

    @staticmethod
    def some(**fields: Any) -> Json:
        return {name: value for name, value in fields.items() if value is not None}

    def vector(self) -> list[float]:
        return [self.random.uniform(-1, 1), self.random.uniform(-1, 1)]

    def rows(self, table: str, new: int, known: int = 0) -> pa.Table:
        recent = self.given[table][-12:]
        ids = list(itertools.islice(self.ids, new))
        self.given[table] += ids
        records = [
            {
                "id": id,
                "n": self.pick(None, 0, 1, 2, 3, 4),
                "text": " ".join(self.random.sample(WORDS, self.pick(1, 2, 3))),
                "vector": self.vector(),
            }
            for id in ids + self.random.sample(recent, min(known, len(recent)))
        ]
        return pa.Table.from_pylist(records, SCHEMA)

    def predicate(self) -> str:
        n, word = self.random.randrange(5), self.pick(*WORDS)
        fits = [f"n = {n}", f"id % 5 = {n}", "n IS NULL", f"n > {n} AND text LIKE '%{word}%'"]
        return str(self.rarely(self.pick("n >", "missing = 1", "x > 3"), self.pick(*fits)))

    def version(self) -> int:
        return int(self.rarely(999, self.pick(1, 1, 2, 2, 3, 4, 6)))

    def catalog(self) -> Step:
        id = self.pick(*NAMESPACES, *NAMESPACES, "missing$c")
        operation, fields = self.pick(
            ("create", self.some(properties=self.pick(None, {"owner": self.pick(*WORDS)}))),
            ("create", {"mode": "exist_ok"}),
            ("describe", {}),
            ("exists", {}),
            ("drop", self.some(mode=self.pick(None, "skip"))),
            ("list", {}),
            ("table/list", {}),
        )
        at_root = operation.endswith("list") and self.pick(False, False, True)
        return Step("namespace", "" if at_root else id, operation, fields)

    def lifecycle(self, table: str) -> Request:
        request: Request = self.rarely(
            self.pick(("drop", {}), ("rename", {"new_table_name": self.pick("t", "u", "v")})),
            self.pick(
                ("exists", {}),
                ("describe", {"load_detailed_metadata": True}),
                ("describe", {"load_detailed_metadata": True, "version": self.version()}),
                ("stats", {}),
            ),
        )
        return request

    def write(self, table: str) -> Request:
        match self.pick("insert", "merge_insert", "update", "delete"):
            case "insert":
                mode = self.rarely("overwrite", self.pick(None, "append"))
                return "insert", self.some(mode=mode), self.rows(table, self.pick(1, 3, 6))
            case "merge_insert":
                updates, inserts = self.pick((True, True), (True, False), (False, True))
                condition = self.rarely("source.n > target.n") if updates else None
                gone = self.pick(None, None, f"n = {self.random.randrange(5)}")
                fields = self.some(
                    on="id",
                    when_matched_update_all=updates,
                    when_matched_update_all_filt=condition,
                    when_not_matched_insert_all=inserts,
                    when_not_matched_by_source_delete=gone is not None,
                    when_not_matched_by_source_delete_filt=gone,
                    use_index=self.pick(None, False),
                )
                return "merge_insert", fields, self.rows(table, 2, known=3)
            case "update":
                value = self.pick(["n", "(n + 1) % 5"], ["n", "NULL"], ["text", "text || ' owl'"])
                updates = [self.rarely(["missing", "1"], value)]
                predicate = self.pick(None, self.predicate(), self.predicate())
                return "update", self.some(updates=updates, predicate=predicate)
            case _:
                return "delete", {"predicate": self.predicate()}

    def read(self, table: str) -> Request:
        version, predicate = self.rarely(self.version()), self.pick(None, self.predicate())
        columns = self.pick(
            None,
            {"column_names": ["text", "id"]},
            {"column_aliases": {"key": "id", "twice": "n * 2"}},
        )
        query = self.some(vector={}, k=0, version=version, filter=predicate, columns=columns)
        match self.pick("count", "scan", "vector", "text"):
            case "count":
                return "count_rows", self.some(version=version, predicate=predicate)
            case "scan":
                return "query", query | self.pick({}, {}, {"k": 4}, {"k": 4, "offset": 3})
            case "vector":
                one = {"single_vector": self.rarely([1, 2, 3], self.vector())}
                return "query", query | self.some(
                    vector=self.pick(one, one, {"multi_vector": [self.vector(), self.vector()]}),
                    k=self.pick(0, 1, 3, 100),
                    distance_type=self.pick(None, "l2", "dot"),
                    prefilter=self.pick(None, True, False),
                    upper_bound=self.rarely(1.0),
                )
            case _:
                terms = " ".join(self.random.sample(WORDS, 2))
                match = {"column": "text", "terms": terms, "operator": self.pick("And", "Or")}
                text = self.pick(
                    {"string_query": {"query": terms, "columns": ["text"]}},
                    {"structured_query": {"query": {"match": match}}},
                )
                return "query", query | {"full_text_query": text, "prefilter": True}

    def columns(self, table: str) -> Request:
        name, other = self.random.sample(ADDED_COLUMNS, 2)
        added = {"name": name, "expression": self.rarely("missing", self.pick("id * 2", "n + 1"))}
        change = self.pick({"rename": other}, {"nullable": True}, {"data_type": "int64"})
        request: Request = self.pick(
            ("add_columns", {"new_columns": [added]}),
            ("add_columns", {"new_columns": [added]}),
            ("alter_columns", {"alterations": [{"path": name} | change]}),
            ("drop_columns", {"columns": [name]}),
        )
        return request

    def indexes(self, table: str) -> Request:
        column = self.pick(*INDEXES)
        index = {"column": self.rarely("missing", column), "index_type": INDEXES[column]}
        route = self.pick("create_index", "create_scalar_index")
        create = ("create_index" if column == "vector" else route, index)
        request: Request = self.pick(
            create,
            create,
            create,
            ("index/list", {}),
            (f"index/{column}_idx/stats", {}),
            (f"index/{column}_idx/drop", {}),
        )
        return request

    def history(self, table: str) -> Request:
        tag, version = self.pick(*TAGS), self.version()
        request: Request = self.pick(
            ("tags/create", {"tag": tag, "version": version}),
            ("tags/create", {"tag": tag, "version": version}),
            ("tags/update", {"tag": tag, "version": version}),
            ("tags/version", {"tag": tag}),
            ("tags/delete", {"tag": tag}),
            ("tags/list", {}),
            ("version/list", {"descending": self.pick(True, False)}),
            ("version/describe", {"version": version}),
            ("restore", {"version": version}),
        )
        return request
