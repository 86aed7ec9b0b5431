"""Real embeddings of real text: short passages of the API documentation that botocore ships."""

import gzip
import html
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import botocore
import numpy as np

from support import process
from support.embedding import MiniLM, Vectors

CACHE = process.REPOSITORY / ".tools" / "embeddings"
CHUNK = 5_000
# The model's time grows with the length of a text, so passages are cut to a few words.
WORDS = 5


def load(count: int) -> tuple[list[str], Vectors]:
    """Distinct texts in a random order, and their vectors. Each chunk is computed once, which
    takes up to half a minute."""
    CACHE.mkdir(exist_ok=True)
    listed = CACHE / "texts.json"
    if not listed.exists():
        passages = sorted(_passages())
        random.Random(0).shuffle(passages)
        listed.write_text(json.dumps(passages))
    texts: list[str] = json.loads(listed.read_text())
    if len(texts) < count:
        raise RuntimeError(f"there are only {len(texts)} passages")
    chunks = []
    for start in range(0, count, CHUNK):
        path, partial = CACHE / f"{start}.npy", CACHE / "partial.npy"
        if not path.exists():
            np.save(partial, MiniLM()(texts[start : start + CHUNK]))
            partial.rename(path)
        chunks.append(np.load(path))
    return texts[:count], np.concatenate(chunks)[:count]


def _passages() -> set[str]:
    found: set[str] = set()
    for path in (Path(botocore.__file__).parent / "data").glob("*/*/service-2.json.gz"):
        for page in _documentation(json.loads(gzip.decompress(path.read_bytes()))):
            for sentence in html.unescape(re.sub("<[^>]+>", " ", page)).lower().split(". "):
                words = sentence.replace(",", "").split()[:WORDS]
                if len(words) == WORDS and all(word.isalpha() and len(word) < 12 for word in words):
                    found.add(" ".join(words))
    return found


def _documentation(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            if key == "documentation" and isinstance(value, str):
                yield value
            else:
                yield from _documentation(value)
