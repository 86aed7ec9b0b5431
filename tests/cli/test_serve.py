"""`pennon serve`: its settings, its first start, its logs and its end."""

import json
import re
import signal
import socket
import stat
from urllib.parse import urlsplit

import pytest

from support import codes, s3
from support.api import Api, arrow_stream, refused
from support.data import rows
from support.process import free_port, wait_until
from support.server import ADMIN_KEY, Server, pennon

ANY_PORT = ["--listen", "127.0.0.1:0"]
WITH_KEY = {"PENNON_ADMIN_KEY": ADMIN_KEY}


def longest_name(api):
    """Reads --max-name-bytes off the refusal of a longer name."""
    with refused(codes.INVALID_INPUT, "--max-name-bytes") as caught:
        api.namespace("n" * 300, "create")
    return int(re.search(r"limit is (\d+)", caught.value.message)[1])


def test_the_root_defaults_to_a_folder_of_the_working_directory(tmp_path):
    with Server(tmp_path, ANY_PORT, WITH_KEY) as server:
        server.admin.namespace("a", "create")
    assert (tmp_path / "pennon-data/__manifest/_versions").is_dir()


def test_the_environment_gives_every_flag(tmp_path):
    port = free_port()
    env = {
        "PENNON_LISTEN": f"127.0.0.1:{port}",
        "PENNON_ROOT": str(tmp_path / "elsewhere"),
        "PENNON_NO_AUTH": "true",
    }
    with Server(tmp_path, [], env) as server:
        assert server.url == f"http://127.0.0.1:{port}"
        Api(server.url).namespace("a", "create")
    assert (tmp_path / "elsewhere/__manifest").is_dir()


@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, 10),
        ([], {"PENNON_MAX_NAME_BYTES": "20"}, 20),
        (["--max-name-bytes", "30"], {"PENNON_MAX_NAME_BYTES": "20"}, 30),
    ],
)
def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, flags, env, expected):
    (tmp_path / "pennon.toml").write_text('listen = "127.0.0.1:0"\nmax-name-bytes = 10\n')
    with Server(tmp_path, ["--config", "pennon.toml", *flags], WITH_KEY | env) as server:
        assert longest_name(server.admin) == expected


@pytest.mark.parametrize("form", ["table", "array"])
def test_a_file_configures_a_bucket(tmp_path, bucket, form):
    options = bucket.storage_options.items()
    if form == "table":
        storage = "[storage-option]\n" + "".join(f'{key} = "{value}"\n' for key, value in options)
    else:
        storage = f"storage_option = {json.dumps([f'{key}={value}' for key, value in options])}"
    config = tmp_path / "pennon.toml"
    config.write_text(f'listen = "127.0.0.1:0"\nroot = "{bucket.uri}"\nno_auth = true\n{storage}')
    with Server(tmp_path, [], {"PENNON_CONFIG": str(config)}) as server:
        Api(server.url).namespace("a", "create")
    assert any(path.startswith("__manifest/") for path in bucket.files())


@pytest.mark.parametrize(
    ("flags", "env", "config", "named"),
    [
        ([], {}, "rooot = 'x'", "rooot"),
        ([], {}, "root = ", "pennon.toml"),
        ([], {}, "credential-ttl = 'soon'", "credential-ttl"),
        (["--vending", "magic"], {}, "", "--vending"),
        (["--storage-option", "no-equals-sign"], {}, "", "--storage-option"),
        ([], {"PENNON_ADMIN_KEY": "short"}, "", "PENNON_ADMIN_KEY"),
        ([], {"PENNON_SIGNING_KEY": "short"}, "", "PENNON_SIGNING_KEY"),
    ],
)
def test_a_bad_setting_is_named_and_stops_the_start(tmp_path, flags, env, config, named):
    (tmp_path / "pennon.toml").write_text(config)
    result = pennon("serve", *ANY_PORT, "--config", "pennon.toml", *flags, env=env, cwd=tmp_path)
    assert result.returncode != 0
    assert named in result.stderr
    assert "listening" not in result.stdout


def test_no_auth_is_refused_beyond_loopback(tmp_path):
    result = pennon("serve", "--no-auth", "--listen", "0.0.0.0:0", cwd=tmp_path)
    assert result.returncode != 0
    assert "--no-auth" in result.stderr
    assert "loopback" in result.stderr


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = pennon("serve", "--listen", address, env=WITH_KEY, cwd=tmp_path)
    assert result.returncode != 0
    assert address in result.stderr


def test_the_first_start_shows_an_administrator_key_once(serve, directory):
    first = serve(directory, env={})
    key = re.match(r"administrator key: (\S+)\nlistening on ", first.output)[1]
    Api(first.url, key).namespace("a", "create")
    first.stop()

    second = serve(directory, env={})
    assert second.output.startswith("listening on ")
    assert Api(second.url, key).namespaces() == ["a"]
    with refused(codes.UNAUTHENTICATED):
        Api(second.url).namespaces()
    assert key not in first.log + second.log
    for path in directory.files():
        assert key.encode() not in (directory.path / path).read_bytes(), path


def test_a_given_administrator_key_is_never_shown(gateway_server):
    assert gateway_server.output == f"listening on {gateway_server.url}\n"
    assert ADMIN_KEY not in gateway_server.log


def test_a_signing_key_kept_in_the_root_is_private_and_outlives_the_process(serve, directory):
    first = serve(directory, env={})
    admin = Api(first.url, first.output.split()[2])
    created = admin.create("t", rows([1]))
    options = admin.table("t", "describe")["storage_options"]
    first.stop()

    (kept,) = (directory.path / "_pennon").rglob("*signing*")
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    second = serve(directory, env={})
    assert s3.keys(s3.client(options | {"aws_endpoint": second.url}), created["location"])


def test_the_public_url_is_the_endpoint_of_gateway_credentials(serve, directory):
    public = f"http://localhost:{free_port()}"
    declared = serve(directory, "--public-url", public).admin.table("t", "declare")
    assert declared["storage_options"]["aws_endpoint"].rstrip("/") == public


def test_json_logs_hold_the_request_id_and_no_key(serve, directory):
    server = serve(directory, "--log-format", "json", "--log", "debug")
    request_id = server.admin.send("POST", "/v1/table/missing/describe", {}).headers["x-request-id"]
    server.stop()
    entries = [json.loads(line) for line in server.log.splitlines()]
    assert any(request_id in json.dumps(entry) for entry in entries)
    assert ADMIN_KEY not in server.log


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda how: how.name)
def test_a_shutdown_finishes_the_upload_in_progress(serve, directory, how):
    server = serve(directory)
    stream = arrow_stream(rows(range(1000)))
    address = urlsplit(server.url)

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex((address.hostname, address.port)) != 0

    # The server sends 100 Continue when the handler starts to read, so the request is in progress.
    with socket.create_connection((address.hostname, address.port), timeout=60) as upload:
        upload.sendall(
            f"POST /v1/table/t/create HTTP/1.1\r\nhost: {address.netloc}\r\n"
            f"x-api-key: {ADMIN_KEY}\r\nexpect: 100-continue\r\n"
            f"content-length: {len(stream)}\r\n\r\n".encode()
        )
        with upload.makefile("rb") as reply:
            assert reply.readline().startswith(b"HTTP/1.1 100")
            assert reply.readline() == b"\r\n"
            server.process.send_signal(how)
            wait_until(refuses_connections, "the server stops listening")
            upload.sendall(stream)
            assert reply.readline().startswith(b"HTTP/1.1 200")

    assert server.process.wait(60) == 0
    assert serve(directory).admin.count("t") == 1000


def test_what_was_acknowledged_survives_a_kill(serve, root):
    first = serve(root)
    first.admin.namespace("a", "create", properties={"owner": "ops"})
    first.admin.create("a$t", rows(range(3)))
    first.process.kill()

    admin = serve(root).admin
    assert admin.namespace("a", "describe")["properties"] == {"owner": "ops"}
    assert admin.count("a$t") == 3
