"""The client that is generated from the spec, and its errors."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lance_namespace_urllib3_client as spec
import pytest

from support import codes
from support.api import Api


def tables(api: Api) -> Any:
    """The table operations. A request may be given as a dict."""
    client = spec.ApiClient(spec.Configuration(host=api.url), "x-api-key", api.key)
    return spec.TableApi(client)


@contextmanager
def rejected(code: int, *words: str) -> Iterator[None]:
    """Expects the block to fail with this code, its HTTP status, and a message with these words."""
    with pytest.raises(spec.ApiException) as caught:
        yield
    body = json.loads(caught.value.body or "")
    assert (body["code"], caught.value.status) == (code, codes.STATUS[code]), body
    for word in words:
        assert word in body["error"], body
