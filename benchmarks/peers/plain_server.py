"""Serve a model with FastAPI, librosa and PyTorch. It is the peer of `benchmarks.speed.server`.

    python -m benchmarks.peers.plain_server MODEL --port PORT

It reads the raw body, which is faster than a form, and predicts on one thread for each core.
"""

import argparse
import asyncio
import io
import os
from concurrent.futures import ThreadPoolExecutor

import librosa
import torch
import uvicorn
from fastapi import FastAPI, Request

from benchmarks.peers.plain_prediction import PlainPredictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    args, app, executor = parser.parse_args(), FastAPI(), ThreadPoolExecutor(os.cpu_count())
    predictor = PlainPredictor(args.model)
    torch.set_num_threads(1)

    def predict_content(content: bytes) -> str:
        return predictor.predict_samples(*librosa.load(io.BytesIO(content), sr=None))

    @app.post("/v1/predict")
    async def predict_upload(request: Request) -> dict[str, str]:
        return {"label": await asyncio.wrap_future(executor.submit(predict_content, await request.body()))}

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    uvicorn.run(app, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
