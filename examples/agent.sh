#!/bin/sh
# An agent's memory with curl. Needs PENNON_URL, and a tenant's key in PENNON_API_KEY.
set -eu

memory() {
    curl -sS --fail-with-body "$PENNON_URL/v1/context/contexts/$1" -H "x-api-key: $PENNON_API_KEY" -d "$2"
    echo
}

memory add '{"records": [{"id": "refunds", "text": "Refunds take five days"}]}'
memory retrieve '{"text": "how long do refunds take?", "limit": 3, "include_embedding": false}'
memory forget '{"ids": ["refunds"]}'
