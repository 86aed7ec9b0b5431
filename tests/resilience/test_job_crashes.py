"""Replicas that are killed with SIGKILL during a job, while both they and LanceDB write.

PENNON_CRASH_ROUNDS sets the number of rounds. A killed replica is in the middle of an erasure, a
compaction, a repartition or a schema change, each in turn. The other does one of them as well.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from urllib3.exceptions import HTTPError

from support import codes
from support.api import ApiError
from support.process import wait_until
from support.record_load import DirectWriteError, RecordLoad
from support.roots import Bucket
from support.settled import assert_no_findings, has_system_job, has_task

ROUNDS = int(os.environ.get("PENNON_CRASH_ROUNDS", "3"))
# A namespace keeps every spec that it has had, so a long run moves on to a new one.
ROUNDS_PER_NAMESPACE = 10
FLAGS = ["--upkeep-interval=2s", "--version-retention=1s"]
OVERTAKEN = "another writer changed the table first"


class Round:
    """Work on two replicas, until the victims among them have been killed."""

    def __init__(self, load, victims, chance, refusals):
        self.load, self.victims, self.chance, self.refusals = load, victims, chance, refusals
        self.stop, self.aimed = threading.Event(), threading.Event()
        self.doomed, self.succeeded = set(), set()

    def run(self, jobs):
        """`jobs` has the job of each replica. They start once each writer has had a success."""
        direct = list(jobs)[-1]
        writers = [(self.load.writes, server) for server in jobs]
        writers.append(([self.load.write_directly], direct))
        with ThreadPoolExecutor(len(writers) + len(jobs)) as pool:
            workers = [pool.submit(self.write, *writer) for writer in writers]

            def wait_for(condition, what):
                wait_until(lambda: condition() or any(map(has_failed, workers)), what, 120)

            try:
                first_steps = {(steps[0], server) for steps, server in writers}
                wait_for(lambda: first_steps <= self.succeeded, "each writer has succeeded")
                workers += [pool.submit(self.repeat_job, job, it) for it, job in jobs.items()]
                wait_for(lambda: all(it.process.poll() for it in self.victims), "victims are dead")
            finally:
                self.stop.set()
                self.aimed.set()
        for worker in workers:
            worker.result()

    def write(self, steps, server):
        for step in itertools.cycle(steps):
            # A delete makes a rewrite start over, so a writer leaves gaps, however slow it is.
            if self.stop.wait(2 * self.attempt(step, server)):
                return

    def repeat_job(self, job, server):
        """The first success shows how long the job takes, and the kill is aimed at the next run."""
        while not self.stop.wait((seconds := self.attempt(job, server)) / 2):
            if (job, server) not in self.succeeded:
                continue
            if server not in self.victims:
                # One repartition after another would turn the victim's job away for ever.
                self.aimed.wait()
                continue
            self.doomed.add(server)
            kill = threading.Timer(self.chance.uniform(0, seconds), server.process.kill)
            kill.start()
            self.aimed.set()
            while kill.is_alive():
                self.attempt(job, server)
            return

    def attempt(self, step, server):
        """Gives the seconds that it took."""
        began = time.monotonic()
        try:
            self.load.run(step, server.admin)
            self.succeeded.add((step, server))
            return time.monotonic() - began
        except ApiError as error:
            # A job turns other jobs and some writes away. No write may lose every try at a commit.
            is_starved = OVERTAKEN in error.message and step in self.load.writes
            if error.code != codes.CONFLICT or is_starved:
                raise
            self.refusals[f"{step.__name__}: {error.message}"] += 1
        except DirectWriteError as error:
            self.refusals[f"{step.__name__}: {str(error)[:80]}"] += 1
        except HTTPError:
            if server not in self.doomed:
                raise
        return 0.1


def has_failed(worker):
    return worker.done() and worker.exception()


@pytest.mark.timeout(300 + 120 * ROUNDS)
def test_kills_during_jobs_lose_and_double_nothing_and_every_job_finishes(serve, root):
    # With these LanceDB writes to storage itself, and not through a replica's gateway.
    flags = FLAGS + (root.sts_flags if isinstance(root, Bucket) else ["--vending=none"])
    replicas = [serve(root, *flags), serve(root, *flags)]
    loads, chance, kills, refusals = [], random.Random(0), itertools.count(), Counter()
    for n in range(ROUNDS):
        if n % ROUNDS_PER_NAMESPACE == 0:
            loads.append(RecordLoad(replicas[0].admin))
        load = loads[-1]
        victims = [replicas, replicas[:1], replicas, replicas[1:]][n % 4]
        jobs = {server: chance.choice(load.jobs) for server in replicas}
        jobs |= {server: load.jobs[next(kills) % len(load.jobs)] for server in victims}
        print(f"round {n}: {[(job.__name__, it in victims) for it, job in jobs.items()]}")
        Round(load, victims, chance, refusals).run(jobs)
        replicas = [serve(root, *flags) if server in victims else server for server in replicas]
        load.check(replicas[n % 2].admin)

    wait_until(lambda: not has_system_job(root), "every job is finished", 120)
    for load in loads:
        wait_until(lambda it=load: not has_task(replicas[0].admin, root, it.name), "its job ends")
        for server in replicas:
            load.check(server.admin)
    for server in replicas:
        server.stop()
    # A write that is killed before it has created its partition leaves its files behind.
    assert_no_findings(root, but="orphaned folder")
    acknowledged = sum((load.acknowledged for load in loads), Counter())
    print(f"{ROUNDS} rounds, acknowledged: {dict(acknowledged)}, refused: {dict(refusals)}")
