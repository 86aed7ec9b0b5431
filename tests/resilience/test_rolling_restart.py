"""Replicas over one bucket, behind nginx with the configuration of deploy/."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from support import process
from support.api import Api
from support.data import ids, partitioned, rows

FRAME = """daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {}
http { access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
uwsgi_temp_path t; scgi_temp_path t; SITE }"""


def test_a_rolling_restart_under_load_fails_no_request(nginx, serve, bucket, tmp_path):
    ports = {default: process.free_port() for default in (2333, 2334, 8080)}
    site = (process.REPOSITORY / "deploy/nginx.conf").read_text()
    for default, port in ports.items():
        site = site.replace(f":{default}", f":{port}")
    (tmp_path / "nginx.conf").write_text(FRAME.replace("SITE", site))

    def start(port):
        return serve(bucket, "--listen", f"127.0.0.1:{port}", *bucket.sts_flags)

    replicas = {port: start(port) for port in (ports[2333], ports[2334])}
    api = Api(f"http://127.0.0.1:{ports[8080]}", replicas[ports[2333]].admin.key)
    numbers, written, stop = itertools.count(), [], threading.Event()

    def work(tenant):
        while not stop.is_set():
            number = next(numbers)
            api.insert(name, rows([number], tenant))
            written.append(number)
            assert api.table(f"{name}$tenant={tenant}", "describe")["storage_options"]
            assert api.count(name, f"id = {number} AND tenant = '{tenant}'") == 1

    def let_work():
        goal = len(written) + 12
        process.wait_until(lambda: len(written) > goal or any(it.done() for it in workers), "work")

    command = [nginx, "-e", "stderr", "-p", str(tmp_path), "-c", "nginx.conf"]
    with process.serving(command, ports[8080]), ThreadPoolExecutor(6) as pool:
        name = partitioned(api)
        workers = [pool.submit(work, f"t{n}") for n in range(6)]
        try:
            for port, replica in replicas.items():
                let_work()
                assert replica.stop() == 0
                let_work()
                start(port)
            let_work()
        finally:
            stop.set()
        for worker in workers:
            worker.result()
        assert ids(api.query(name)) == sorted(written)
