"""PostgreSQL with pgvector: one table keyed by tenant, exact search and synced commits."""

import csv
import io
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benches.load import Load
from benches.stores.store import TENANTS, TOP, Corpus, Vector
from support import process
from support.embedding import DIMENSIONS

PROGRAMS = process.REPOSITORY / ".tools" / "postgres" / "bin"
# Its buffers get what Pennon's cache has by default.
SETTINGS = ["listen_addresses=127.0.0.1", "unix_socket_directories=", "shared_buffers=1GB"]
TABLE = f"""
    CREATE EXTENSION vector;
    CREATE TABLE records (
        tenant int, id text, text text, embedding vector({DIMENSIONS}), PRIMARY KEY (tenant, id)
    )"""
SEARCH = f"""
    SELECT id, text, embedding <-> CAST(:vector AS vector) AS distance FROM records
    WHERE tenant = :tenant ORDER BY distance LIMIT {TOP};"""
ADD = "INSERT INTO records VALUES (:tenant, gen_random_uuid(), 'note', CAST(:vector AS vector));"


class Pgvector:
    name = "pgvector"

    def __init__(self, port: int, corpus: Corpus) -> None:
        self.corpus = corpus
        self.database = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        ready = [str(PROGRAMS / "pg_isready"), "--quiet", "--dbname", self.database]
        process.wait_until(lambda: subprocess.call(ready) == 0, "PostgreSQL is ready")
        self._sql(TABLE)
        records = list(zip(corpus.ids, corpus.texts, corpus.vectors, strict=True))
        for tenant in range(TENANTS):
            rows = io.StringIO()
            csv.writer(rows).writerows((tenant, *record) for record in records)
            self._sql("COPY records FROM STDIN CSV", rows.getvalue())
        self._sql("VACUUM ANALYZE")
        self._sql("CHECKPOINT")

    def nearest(self, tenant: int) -> list[str]:
        query = SEARCH.replace(":vector", f"'{self.corpus.queries[tenant]}'")
        rows = self._sql(query.replace(":tenant", str(tenant)))
        return [row[0] for row in csv.reader(rows.splitlines())]

    def search(self, connections: int, seconds: int) -> Load:
        return self._pgbench(SEARCH, self.corpus.queries[0], connections, seconds)

    def add(self, connections: int, seconds: int) -> Load:
        return self._pgbench(ADD, self.corpus.vectors[0], connections, seconds)

    def count(self) -> int:
        return int(self._sql("SELECT count(*) FROM records"))

    def _sql(self, statement: str, rows: str = "") -> str:
        options = ["--no-psqlrc", "--quiet", "--csv", "--tuples-only"]
        return self._run("psql", [*options, "--command", statement], rows)

    def _pgbench(self, statement: str, vector: Vector, connections: int, seconds: int) -> Load:
        """The vector is a parameter, which the server parses for each request as the others do."""
        script = f"\\set tenant random(0, {TENANTS - 1})\n{statement}"
        with tempfile.TemporaryDirectory() as folder:
            options = [
                "--no-vacuum",
                "--protocol=prepared",
                "--file=-",
                f"--define=vector={vector}",
            ]
            options += [f"--client={connections}", f"--time={seconds}"]
            report = self._run("pgbench", [*options, "--log", f"--log-prefix={folder}/log"], script)
            (log,) = Path(folder).iterdir()
            micros = np.loadtxt(log, usecols=2)
        (rate,) = re.findall(r"^tps = ([\d.]+)", report, re.MULTILINE)
        p50, p99 = np.percentile(micros, [50, 99]) / 1e3
        return Load(len(micros), len(micros) / float(rate), p50, p99, [])

    def _run(self, program: str, options: list[str], given: str) -> str:
        command = [str(PROGRAMS / program), *options, self.database]
        return subprocess.check_output(command, input=given, text=True)


def _server_command(program: str, data: Path) -> list[str]:
    # PostgreSQL refuses to run as root, who has another id in a user namespace.
    as_other = ["unshare", "--map-user=1"] if os.geteuid() == 0 else []
    return [*as_other, str(PROGRAMS / program), "-D", str(data)]


@contextmanager
def start(folder: Path, corpus: Corpus) -> Iterator[Pgvector]:
    port, data = process.free_port(), folder / "data"
    options = ["--username=postgres", "--auth=trust", "--no-locale", "--encoding=UTF8"]
    subprocess.check_output([*_server_command("initdb", data), *options])
    command = _server_command("postgres", data)
    command += [f"--{it}" for it in [*SETTINGS, f"port={port}", "log_min_messages=panic"]]
    with process.serving(command, port):
        yield Pgvector(port, corpus)
