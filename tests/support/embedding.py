"""A small real embedding model, and a loopback endpoint that speaks OpenAI's API for any model."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.stub import Call, Stub

MODEL, DIMENSIONS = "Xenova/all-MiniLM-L6-v2", 384
Vectors = NDArray[np.float32]


class MiniLM:
    """The model in its 8-bit ONNX form, 23 MB, which the first use fetches from Hugging Face."""

    def __init__(self) -> None:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        weights = hf_hub_download(MODEL, "onnx/model_quantized.onnx")
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._tokenizer.encode_batch(texts, padding=None)]

    def __call__(self, texts: Sequence[str]) -> Vectors:
        # Texts of one length run together, so none needs padding.
        tokens, by_length = self.tokens(texts), defaultdict(list)
        for position, ids in enumerate(tokens):
            by_length[len(ids)].append(position)
        vectors = np.empty((len(texts), DIMENSIONS), np.float32)
        for alike in by_length.values():
            for start in range(0, len(alike), 32):
                positions = alike[start : start + 32]
                vectors[positions] = self._pooled(np.array([tokens[n] for n in positions]))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _pooled(self, ids: NDArray[np.int64]) -> Any:
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        return self._session.run(None, inputs)[0].mean(axis=1)


class Endpoint(Stub):
    """Serves `embed` at /v1/embeddings, and keeps the requests. An exception becomes a 500."""

    def __init__(self, embed: Callable[[Sequence[str]], Any]) -> None:
        super().__init__(self._answer)
        self._embed = embed
        self.flags = ["--embedding-url", f"{self.url}/v1", "--embedding-model", MODEL]

    @property
    def requests(self) -> list[Any]:
        return [json.loads(call.body) for call in self.calls if call.path == "/v1/embeddings"]

    def _answer(self, call: Call) -> tuple[int, bytes]:
        try:
            vectors = self._embed(json.loads(call.body)["input"])
        except Exception as failure:
            return 500, json.dumps({"error": {"message": str(failure)}}).encode()
        data = [{"index": n, "embedding": list(map(float, v))} for n, v in enumerate(vectors)]
        # The API does not promise an order.
        return 200, json.dumps({"object": "list", "data": data[::-1]}).encode()
