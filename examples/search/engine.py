"""An ordinary search engine, with no Tidewise in it: BM25, and then a cross-encoder over the best few."""

import csv
import gzip
import math
import os
import re
import sqlite3
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = os.environ.get("MODEL", "cross-encoder/ms-marco-MiniLM-L6-v2")
FOUND, SHOWN = 40, 10
WORST_GRADE = 4  # Cranfield's grade 1 is a complete answer, and 4 is of least interest


def rows(folder, name):
    """The rows of the folder's CSV file that has `name` in its own."""
    if not (path := next(Path(folder).glob(f"*{name}*.csv*"), None)):
        raise SystemExit(f"{folder} has no {name}.csv; docs/search.md says what it needs")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def judged_queries(folder):
    """Each query's text, and the gain of each document that was judged relevant to it."""
    gains = defaultdict(dict)
    for row in rows(folder, "judgements"):
        gains[row["query"]][row["document"]] = max(WORST_GRADE + 1 - int(row["grade"]), 0)
    return [{"text": row["text"], "gains": gains[row["query"]]} for row in rows(folder, "queries")]


def ndcg(query, found):
    def dcg(gains):
        return sum(gain / math.log2(place + 2) for place, gain in enumerate(gains[:SHOWN]))

    best = dcg(sorted(query["gains"].values(), reverse=True))
    return dcg([query["gains"].get(each, 0) for each in found]) / best if best else 0.0


class Engine:
    def __init__(self, folder):
        self.index = sqlite3.connect(":memory:", check_same_thread=False)
        self.index.execute("create virtual table documents using fts5(id unindexed, title, body, tokenize=porter)")
        self.index.executemany("insert into documents values (:id, :title, :body)", rows(folder, "documents"))
        torch.set_num_threads(1)
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
        if torch.cpu.get_capabilities().get("avx512_bf16"):  # twice as fast, and the same order
            self.model.bfloat16()
        self.relevance("warm", ["up"], 16)  # the first call allocates; let no request pay for that

    def search(self, text, depth, tokens):
        """The best documents' IDs. The first `depth` are read again, as far as `tokens` with the query."""
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", text)[:100]) or '""'
        query = "select id, body, -rank from documents where documents match ? order by rank limit ?"
        found = self.index.execute(query, (words, FOUND)).fetchall()
        if len(head := found[:depth]) > 1:
            bm25, read = [score for _, _, score in head], self.relevance(text, [body for _, body, _ in head], tokens)
            found[:depth] = [head[place] for place in np.argsort(-standard(bm25) - standard(read), kind="stable")]
        return [each for each, _, _ in found[:SHOWN]]

    @torch.inference_mode()
    def relevance(self, text, bodies, tokens):
        options = {"padding": True, "truncation": True, "max_length": tokens, "return_tensors": "pt"}
        return self.model(**self.tokenizer([text] * len(bodies), bodies, **options)).logits[:, 0].tolist()


def standard(scores):
    return (scores - np.mean(scores)) / (np.std(scores) or 1.0)
