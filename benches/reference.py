"""The reference server as a program: `python -m benches.reference PORT PROPERTIES_AS_JSON`."""

import json
import signal
import sys

from lance.namespace import RestAdapter

if __name__ == "__main__":
    with RestAdapter("dir", json.loads(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1])):
        signal.pause()
