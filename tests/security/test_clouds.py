"""Vending on Azure, against Azurite, and on GCS, against a mock of the documented exchange."""

import base64
import hashlib
import hmac
import json
import time
from urllib.parse import parse_qsl, urlencode

import jwt
import pytest
import urllib3

from support import codes, process, tls
from support.api import grant, refused
from support.data import ids, rows
from support.node import CLIENT, started
from support.roots import Bucket
from support.server import ADMIN_KEY
from support.stub import Stub

OWN_TOKEN = "zq-the-server-s-own-token"
NO_OBJECTS = b"<ListBucketResult></ListBucketResult>"


@pytest.fixture
def gcs(serve, directory):
    """A table in a bucket, and a token service whose answer a test can replace."""
    answers = [(200, json.dumps({"access_token": "narrow", "expires_in": 3600}).encode())]

    def answer(call):
        if call.path == "/token":
            return answers[-1]
        return (200, NO_OBJECTS) if "list-type" in call.path else (404, b"")

    with Stub(answer) as stub:
        options = [
            f"google_base_url={stub.url}",
            f"google_bearer_token={OWN_TOKEN}",
            "allow_http=true",
        ]
        options.append(
            "google_service_account_key="
            + json.dumps(
                {"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": True}
            )
        )
        flags = ["--allow-location", "gs://b/p", "--sts-endpoint", f"{stub.url}/token"]
        server = serve(directory, *flags, *(f"--storage-option={it}" for it in options))
        server.admin.table("t", "declare", location="gs://b/p/it's", vend_credentials=False)
        yield server, stub, answers


def test_gcs_tokens_are_bounded_to_one_prefix_and_one_role(gcs):
    server, stub, _ = gcs
    for role, google_role in [("reader", "objectViewer"), ("writer", "objectUser")]:
        reply = server.admin.with_key(grant("", role)).table("t", "describe")
        assert reply["storage_options"]["google_storage_token"] == "narrow"
        form = dict(parse_qsl([it for it in stub.calls if it.path == "/token"][-1].body.decode()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:token-exchange"
        assert form["subject_token"] == OWN_TOKEN
        (rule,) = json.loads(form["options"])["accessBoundary"]["accessBoundaryRules"]
        folder = r"p/it\U00000027s/"
        objects = f"resource.name.startsWith('projects/_/buckets/b/objects/{folder}')"
        listing = "api.getAttribute('storage.googleapis.com/objectListPrefix', '')"
        assert rule == {
            "availableResource": "//storage.googleapis.com/projects/_/buckets/b",
            "availablePermissions": [f"inRole:roles/storage.{google_role}"],
            "availabilityCondition": {
                "expression": f"{objects} || {listing}.startsWith('{folder}')"
            },
        }


@pytest.mark.parametrize(
    "answer",
    [
        (403, OWN_TOKEN.encode()),
        (200, b"{}"),
        (200, json.dumps({"access_token": OWN_TOKEN}).encode()),
    ],
    ids=["refused", "empty", "not narrowed"],
)
def test_a_failed_exchange_fails_the_request(gcs, answer):
    server, _, answers = gcs
    answers.append(answer)
    with refused(codes.UNAVAILABLE) as caught:
        server.admin.table("t", "describe")
    assert caught.value.message == "storage is unavailable; try again shortly"
    assert OWN_TOKEN not in server.log


def test_azure_serves_a_root_and_signs_for_one_directory(node, serve, tmp_path):
    (cert, key), port, now = tls.certificate(tmp_path), process.free_port(), int(time.time())
    endpoint = f"https://127.0.0.1:{port}/devstoreaccount1"
    claims = {
        "aud": "https://storage.azure.com",
        "iss": "https://sts.windows.net/t/",
        "oid": "o",
        "tid": "t",
    }
    bearer = jwt.encode(claims | {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}, "k" * 32)
    http = urllib3.PoolManager(ca_certs=cert, retries=False)
    signed_in = {"authorization": f"Bearer {bearer}", "x-ms-version": "2020-12-06"}
    flags = ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"]
    flags += [
        "--oauth",
        "basic",
        "--cert",
        cert,
        "--key",
        key,
        "--disableTelemetry",
        "--skipApiVersionCheck",
    ]
    with started(
        node, port, CLIENT / "node_modules/azurite/dist/src/blob/main.js", *flags, cwd=tmp_path
    ):
        assert (
            http.request("PUT", f"{endpoint}/box?restype=container", headers=signed_in).status
            == 201
        )
        options = {
            "azure_storage_account_name": "devstoreaccount1",
            "azure_storage_endpoint": endpoint,
        }
        root = Bucket("az://box/root", options | {"azure_storage_token": bearer})
        env = {"PENNON_ADMIN_KEY": ADMIN_KEY, "SSL_CERT_FILE": cert}
        server = serve(root, "--vending", "azure", env=env)
        server.admin.create("t", rows([1, 2]))
        assert ids(server.admin.query("t")) == [1, 2]
        described = server.admin.with_key(grant("", "reader")).table("t", "describe")
        assert bearer not in json.dumps(described) + server.log
        sas = dict(parse_qsl(described["storage_options"]["azure_storage_sas_token"]))
        assert (sas["sp"], sas["sr"], sas["sdd"], sas["spr"]) == ("rl", "d", "2", "https")

        info = f"<KeyInfo><Start>{sas['skt']}</Start><Expiry>{sas['ske']}</Expiry></KeyInfo>"
        url = f"{endpoint}/?restype=service&comp=userdelegationkey"
        reply = http.request(
            "POST", url, body=info, headers=signed_in | {"content-type": "application/xml"}
        )
        secret = base64.b64decode(reply.data.decode().split("<Value>")[1].split("<")[0])

        def signature(resource, kind):
            head = [sas["sp"], "", sas["se"], f"/blob/devstoreaccount1/{resource}"]
            head += [sas[name] for name in ["skoid", "sktid", "skt", "ske", "sks", "skv"]]
            text = "\n".join([*head, "", "", "", "", "https", sas["sv"], kind, *[""] * 7])
            return base64.b64encode(hmac.digest(secret, text.encode(), hashlib.sha256)).decode()

        # Azurite knows no SAS for a directory. It takes the same layout signed for a container.
        assert sas["sig"] == signature("box/root/t.lance", "d")
        del sas["sdd"]
        for resource, status in [("box", 200), ("other", 403)]:
            query = urlencode(sas | {"sr": "c", "sig": signature(resource, "c")})
            assert (
                http.request("GET", f"{endpoint}/box?restype=container&comp=list&{query}").status
                == status
            )
