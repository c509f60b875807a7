"""The commands past their limits, on ten times their usual input, and under Ctrl-C, with 4 GB for each process."""

import argparse
import gzip
import random
import shutil
import sys
import tempfile
from pathlib import Path

import duckdb
import numpy as np
from PIL import Image

from benchmarks.robustness.commands import run
from benchmarks.training import logs

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAN = "request,tier,value,cost\n"
CHAIN = (EXAMPLES / "chain.toml").read_text()


def text(content):
    return lambda path: path.write_text(content)


def query(sql):
    return lambda path: duckdb.sql(f"copy ({sql}) to '{path}'")


def bomb(head, piece, megabytes):
    """Members of a gzip file may simply follow each other."""
    member = gzip.compress(piece * (2**20 // len(piece)))
    return lambda path: path.write_bytes(gzip.compress(head) + member * megabytes)


def requests(count, tiers=8):
    return query(f"""select r as request, t as tier, (1 + hash(r) % 97) * sqrt(t + 1) as value, 1 + t as cost,
        r % 1000 as "group" from range({count}) a(r), range({tiers}) b(t)""")


def sparse(size):
    def write(path):
        with path.open("wb") as file:
            file.truncate(size)

    return write


def clicks(rows):
    return lambda path: logs.write_csv(logs.clicks(rows), path)


def edges(count):
    return query(f"select hash(range) % {count // 10} as src, hash(-range) % {count // 10} as dst from range({count})")


def pictures(count):
    def write(folder):
        folder.mkdir(exist_ok=True)
        for seed in range(count):
            noise = np.random.default_rng(seed // 2).integers(256, size=(8, 8, 3), dtype=np.uint8)
            Image.fromarray(noise).resize((300 + 100 * (seed % 2),) * 2).save(folder / f"{seed}.jpg")

    return write


def deep_chain(modules):
    """Each module calls the next twice."""
    calls = ", ".join(f'm{n} = ["m{n + 1}", "m{n + 1}"]' for n in range(modules - 1))
    tables = "".join(f"[modules.m{n}]\n" for n in range(modules))
    return text(f"{tables}[scenarios.s]\ntarget_ms = 100\ntraffic.steps = [[1, 1]]\ncalls = {{ {calls} }}\n")


ON_PLAN, ON_TRAIN = "plan {} --budget 50%", "train lr {} --out model"
LIMITS = {  # the file, how it is made, and the command
    "a line of 8 GB": ("line.csv.gz", bomb(PLAN.encode(), b"x", 8000), ON_PLAN),
    "a billion rows, gzipped": ("rows.csv.gz", bomb(PLAN.encode(), b"a,b,1,1\n", 8000), ON_PLAN),
    "101 million rows, in Parquet": (
        "rows.parquet",
        query("select 1 as request, 1 as tier, 1 as value, 1 as cost from range(101000000)"),
        ON_PLAN,
    ),
    "20,000 columns": ("wide.csv", text(PLAN.strip() + ",x" * 20_000 + "\na,b,1,1\n"), ON_PLAN),
    "100,000 tiers": ("tiers.csv", requests(1, 100_000), ON_PLAN),
    "JSON nested 100,000 deep": ("deep.jsonl", text('{"request": ' + "[" * 10**5 + "]" * 10**5 + "}\n"), ON_PLAN),
    "1.1 million groups": ("groups.parquet", requests(1_100_000, 2), "curves {} --by request"),
    "a billion bins": ("few.csv", requests(10), "curves {} --by value:1000000000"),
    "a peak of 1e30": ("peak.csv", text("time,count\n0,1e30\n1,1\n"), f"capacity {EXAMPLES}/requests.csv --trace {{}}"),
    "a replay of 1e12": ("many.csv", text("time,count\n0,1e12\n1,1\n"), "replay http://127.0.0.1:9 --trace {}"),
    "a topology of 8 GB": ("huge.toml", sparse(2**33), "simulate {}"),
    "a key with a million dots": ("dots.toml", text("a" + ".a" * 10**6 + " = 1"), "simulate {}"),
    "2^40 visits a request": ("calls.toml", deep_chain(40), "simulate {}"),
    "300 modules": ("modules.toml", deep_chain(300), "simulate {}"),
    "a billion replicas": ("replicas.toml", text(CHAIN.replace("replicas = ", "replicas = 100000000")), "simulate {}"),
    "a policy nested a million deep": (
        "deep.toml",
        text("a = " + "[" * 10**6),
        "policy diff {} --controller http://127.0.0.1:9",
    ),
    "a log's line of 8 GB": ("long.csv.gz", bomb(b"click,a\n1,a\n0,b\n", b"x", 8000), ON_TRAIN),
    "a log's quote that never closes": ("open.csv.gz", bomb(b'click,a\n1,a\n0,b\n1,"', b"x\n", 8000), ON_TRAIN),
    "a spec of 8 GB": ("huge.json", sparse(2**33), f"train lr {EXAMPLES}/requests.csv --out model --spec {{}}"),
    "a mesh of 1e12 workers": ("few.csv", clicks(100), "train transformer {} --out model --mesh 9999x9999x9999"),
    "a fleet of 1e12 cores": ("none", text(""), "fleet simulate --cores 1000000000000"),
    "a COCO file of 8 GB": ("coco.json", sparse(2**33), "images train text {} --out detector"),
    "an embedding a billion wide": ("few.csv", clicks(100), "train fm {} --out model --set dim=1000000000"),
}
SIZES = {  # how the input is made at a size, its usual size, and the command
    "plan": ("log.parquet", requests, 100_000, ON_PLAN + " --report plan.html"),
    "curves": ("log.parquet", requests, 100_000, "curves {}"),
    "capacity": ("log.parquet", requests, 100_000, f"capacity {{}} --trace {EXAMPLES}/traffic.csv"),
    "train": ("clicks.csv", clicks, 200_000, "train deepfm {} --out model --epochs 1"),
    "predict": ("clicks.csv", clicks, 200_000, "predict model {} --out scores.csv"),
    "gbdt": ("clicks.csv", clicks, 100_000, "train gbdt {} --out trees --epochs 20"),
    "pagerank": ("edges.csv", edges, 500_000, "train pagerank {} --out ranks"),
    "duplicates": ("pictures", pictures, 100, "images duplicates {}"),
}
INTERRUPTED = [
    "plan log.parquet --budget 50% --report plan.html",
    "curves log.parquet",
    f"capacity log.parquet --trace {EXAMPLES}/traffic.csv",
    f"simulate {EXAMPLES}/chain.toml --report chain.html",
    "controller --port 18700",
    "train deepfm clicks.csv --out other",
    "train lr clicks.csv --out other --workers 2",
    "predict model clicks.csv --out scores.csv",
    "serve model --port 18000",
    "tune lr clicks.csv --out other",
    "federate horizontal lr --parties 3 --out other --listen 127.0.0.1:18750",
    "images train text --out other",
    "fleet submit --wait -- sleep 100",
    "fleet simulate",
    "demo",
]


def show(name, ended, good):
    said = (ended.error.strip().splitlines() or [""])[-1].removeprefix("tidewise: ")[:110]
    good = good and not ended.litter and "Traceback" not in ended.error
    figures = f"status {ended.status}, {ended.cpu_s:5.1f} CPU-s, {ended.megabytes:5.0f} MB"
    print(f"{'ok ' if good else 'BAD'} {name:36} {figures}  {said}", *ended.litter, flush=True)
    return good


def limits(folder, chosen):
    for name, (file, make, line) in LIMITS.items():
        if chosen(name):
            make(folder / file)
            ended = run(line.format(file), folder, 120)
            yield show(name, ended, ended.status == 2)
            (folder / file).unlink()


def sizes(folder, chosen):
    for name, (file, make, usual, line) in SIZES.items():
        for count in (usual, 10 * usual) if chosen(name) else ():
            make(count)(folder / file)
            ended = run(line.format(file), folder, 1200)
            yield show(f"{name}, {count:,}", ended, ended.status == 0)


def interrupts(folder, chosen):
    requests(1_000_000)(folder / "log.parquet")
    clicks(1_000_000)(folder / "clicks.csv")
    run("train lr clicks.csv --out model --epochs 1", folder, 600)
    chance = random.Random(0)
    for line in filter(chosen, INTERRUPTED):
        for after_s in (chance.uniform(1, 3), chance.uniform(3, 12)):
            ended = run(line, folder, 60, after_s)
            yield show(f"{line[:24]} at {after_s:.1f} s", ended, ended.status in (0, 1, 130))
            shutil.rmtree(folder / "other", ignore_errors=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["limits", "sizes", "interrupts"])
    parser.add_argument("words", nargs="*", default=[""], help="run only the cases that have one of these")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = list(globals()[options.part](Path(folder), lambda name: any(each in name for each in options.words)))
    print(f"{sum(results)} of {len(results)} as they should be")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
