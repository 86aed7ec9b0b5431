"""An agent's memory with no SDK. Needs PENNON_URL, and a tenant's key in PENNON_API_KEY."""

import json
import os
from typing import Any
from urllib.request import Request, urlopen


def memory(operation: str, **body: Any) -> Any:
    url = f"{os.environ['PENNON_URL']}/v1/context/contexts/{operation}"
    headers = {"x-api-key": os.environ["PENNON_API_KEY"]}
    with urlopen(Request(url, json.dumps(body).encode(), headers)) as reply:
        return json.load(reply)


memory("upsert", records=[{"external_id": "drink", "text": "The user drinks coffee"}])
memory("upsert", records=[{"external_id": "drink", "text": "The user drinks green tea"}])
for hit in memory("retrieve", text="what the user drinks")["results"]:
    print(hit["record"]["text_payload"])
