"""Check uploaded creatives, with the input size and the descriptor size as knobs.

TEXT_MODEL=text SEARCH_MODEL=products CATALOGUE=pictures uvicorn examples.creatives:app
curl --data-binary @ad.jpg 'http://127.0.0.1:8000/check?worth=3'
"""

import io
import os
from pathlib import Path

import faiss
import numpy as np
from fastapi import FastAPI, HTTPException, Request
from PIL import Image

from tidewise import Agent
from tidewise.vision import Describer, Detector

detector, describer = Detector(os.environ["TEXT_MODEL"]), Describer(os.environ["SEARCH_MODEL"])
agent = Agent("creatives", target_ms=float(os.environ.get("TARGET_MS", 300)))
side = agent.knob("side", tiers=[416, 512, 608], gains=[0.85, 0.96, 1.0])
dim = agent.knob("dim", tiers=[32, 64, 256], gains=[0.9, 0.96, 1.0])

catalogue = sorted(Path(os.environ["CATALOGUE"]).rglob("*.jpg"))
descriptors = np.stack([describer.describe(Image.open(path)) for path in catalogue])
indexes = {size: faiss.IndexFlatIP(size) for size in dim.tiers}
for size, index in indexes.items():
    index.add(descriptors[:, :size] / np.linalg.norm(descriptors[:, :size], axis=1, keepdims=True))

api = FastAPI()


@api.post("/check")
async def check(request: Request, worth: float = 1.0):
    try:
        picture = Image.open(io.BytesIO(await request.body()), formats=["JPEG", "PNG", "WEBP"])
        picture.load()
    except (OSError, Image.DecompressionBombError) as error:
        raise HTTPException(422, "the body is not a picture") from error
    with side.choose(value=worth) as pixels:
        boxes, _ = detector.find(picture, side=pixels)
    with dim.choose(value=worth) as size:
        _, rows = indexes[size].search(describer.describe(picture, dim=size)[None], 1)
    return {"text": boxes.round().tolist(), "product": catalogue[rows[0, 0]].parent.name, "side": pixels, "dim": size}


app = agent.asgi(api)
