"""Search that reranks as many passages with a cross-encoder as the moment allows.

Run it with `uvicorn examples.rerank:app`, after `pip install torch transformers`, and ask for
/search?q=how+do+bees+talk. It searches the lines of the file in PASSAGES, or a few of its own.
"""

import os
from pathlib import Path

import torch
from fastapi import FastAPI
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tidewise import Agent

MODEL = os.environ.get("MODEL", "cross-encoder/ms-marco-MiniLM-L6-v2")
PASSAGES = [
    "How do you talk to a landlord about bees in the wall?",
    "Honey bees communicate by dancing, and by the scents that they give off.",
    "Spelling bees do test how children talk and write.",
    "A tide is the rise and fall of the sea under the pull of the moon.",
    "Sourdough rises because wild yeast ferments the flour.",
    "Whales call to each other over hundreds of kilometres.",
]
if path := os.environ.get("PASSAGES"):
    PASSAGES = Path(path).read_text().splitlines()
WORDS = [set(passage.lower().split()) for passage in PASSAGES]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
agent = Agent("search", target_ms=float(os.environ.get("TARGET_MS", 400)))
reranked = agent.knob("reranked", tiers=[0, 4, 8, 16, 32], gains=[0.55, 0.8, 0.9, 0.96, 1.0])
app = FastAPI()
app.add_middleware(agent.asgi)


@torch.inference_mode()
def rerank(query, passages):
    pairs = tokenizer([query] * len(passages), passages, padding=True, truncation=True, return_tensors="pt")
    return [passages[place] for place in model(**pairs).logits[:, 0].argsort(descending=True)]


@app.get("/search")
async def search(q: str, paying: bool = False):
    words = set(q.lower().split())
    found = [PASSAGES[place] for place in sorted(range(len(WORDS)), key=lambda place: -len(WORDS[place] & words))[:32]]
    with reranked.choose(value=5 if paying else 1, size=len(q) + 100) as n:
        if n:
            found[:n] = rerank(q, found[:n])
    return {"reranked": n, "passages": found[:3]}


@app.get("/healthz")
async def healthz():
    return "ok"


rerank("warm", ["up"])  # the first call allocates; let no request pay for that
