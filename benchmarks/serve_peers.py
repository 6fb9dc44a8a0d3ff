"""The servers that a user would write: FastAPI around model.onnx, or around transformers' pipeline.

Each gives the best label only, at /def and at /async.
Run as: OMP_NUM_THREADS=CORES python -m benchmarks.serve_peers onnx|pipeline FOLDER
"""

import json
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

Classify = Callable[[str], list[dict[str, Any]]]


class Body(BaseModel):
    inputs: str


def onnx(folder: Path) -> Classify:
    import onnxruntime
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])  # its default ignores a container's quota
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    labels = json.loads((folder / "config.json").read_bytes())["id2label"]

    def classify(text: str) -> list[dict[str, Any]]:
        row = tokenizer.encode(text)
        inputs = {"input_ids": row.ids, "attention_mask": row.attention_mask, "token_type_ids": row.type_ids}
        (logits,) = session.run(["logits"], {name: np.array([ids]) for name, ids in inputs.items()})[0]
        return [{"label": labels[str(logits.argmax())], "score": float(1 / np.exp(logits - logits.max()).sum())}]

    return classify


def pipeline(folder: Path) -> Classify:
    import transformers

    return transformers.pipeline("text-classification", str(folder), device="cpu")


def main(kind: str, folder: str) -> None:
    classify, app = {"onnx": onnx, "pipeline": pipeline}[kind](Path(folder)), FastAPI()

    @app.post("/def")
    def in_a_thread(body: Body) -> list[dict[str, Any]]:
        return classify(body.inputs)

    @app.post("/async")
    async def in_the_loop(body: Body) -> list[dict[str, Any]]:
        return classify(body.inputs)

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # as on a port that uvicorn opens itself
    print(json.dumps({"url": f"http://127.0.0.1:{listener.getsockname()[1]}"}), flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
