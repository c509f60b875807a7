"""From a table's files and a learner to a bundle: whole, or as an increment on the last one."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array, create_arrays, read_arrays, write_arrays
from tidewise.contracts.checkpoint import Checkpoint, table_file, table_files
from tidewise.contracts.model import INPUT, Bundle, File
from tidewise.features import index
from tidewise.scoring.scorer import Layer, Scorer
from tidewise.train.embedding.table import pieces
from tidewise.train.export.quality import Quality, merit_of, scored
from tidewise.train.learner import Batch

MAX_INCREMENTS = 4  # each is one more probe for a key that it lacks; past this they are merged
INT8_LOSS = 0.001  # of AUC, R² or NDCG
INT8_FROM_BYTES = 2**16  # under this, converting a row's input costs more than integers save
INT8_FROM_ROWS = 1000  # that differ from the usual label, to tell so small a loss from noise
CALIBRATION_INPUTS = 8


def bundle_of(out: Path, checkpoint: Checkpoint, graph: bytes, tables: Path, earlier: Bundle | None = None) -> Bundle:
    """Write the files for the rows that the shards saved in `tables`. With `earlier`, those are the changed ones."""
    dim, parts = checkpoint.settings["dim"], [read_arrays(file) for file in table_files(tables)]
    kept = earlier.embeddings if earlier else ()
    if len(kept) > MAX_INCREMENTS:
        parts, kept = [_merged([*parts, *(_part(Layer.open(out / file.name, dim)) for file in kept[:0:-1])])], kept[:1]
    (draft := out / ".draft.onnx").write_bytes(graph)
    return Bundle(
        model=checkpoint.model,
        spec=checkpoint.spec,
        dim=dim,
        rows_learned=checkpoint.course.rows,
        graph=File.adopt(draft, "graph"),
        embeddings=(*kept, _write_layer(out, parts, dim)),
    )


def bundle_with(out: Path, checkpoint: Checkpoint, graph: bytes, keys: Array, rows: Array, **more: Any) -> Bundle:
    """Write the files of a bundle whose table is in memory. It is not yet published."""
    with TemporaryDirectory(dir=out, prefix=".draft") as scratch:
        write_arrays(Path(scratch, table_file(0)), {"keys": keys, "rows": rows.astype(np.float32, copy=False)})
        sized = checkpoint.model_copy(update={"settings": {**checkpoint.settings, "dim": rows.shape[1]}})
        return bundle_of(out, sized, graph, Path(scratch)).model_copy(update=more)


def outgrown(out: Path, bundle: Bundle) -> bool:
    """Whether the increments have become larger than the table under them, which should then be written again."""
    whole, *increments = ((out / file.name).stat().st_size for file in bundle.embeddings)
    return sum(increments) > whole


def with_int8(out: Path, scorer: Scorer, held: Sequence[Batch], quality: Quality, say: Callable[[str], None]) -> Bundle:
    """Add an int8 graph if it costs every label under INT8_LOSS. If it is tried, `quality` gets the largest cost.

    Its scales are fixed here, so a row's score never depends on the rows that share its batch.
    """
    bundle, labels = scorer.bundle, np.concatenate([batch.labels for batch in held])
    graph, draft = out / bundle.graph.name, out / ".draft.onnx"
    if (
        graph.stat().st_size < INT8_FROM_BYTES
        or min(map(_telling_rows, labels.reshape(len(labels), -1).T)) < INT8_FROM_ROWS
    ):
        return bundle
    import onnx
    from onnxruntime import quantization

    network = onnx.load_from_string(graph.read_bytes()).graph
    constants = {each.name for each in network.initializer}
    sums = [node.name for node in network.node if node.op_type == "Gemm" and node.input[0] in constants]  # too cheap
    inputs = ({INPUT: scorer.fields(batch.tokens)} for batch in held[:CALIBRATION_INPUTS])
    logging.disable(logging.WARNING)  # it advises a step that these graphs do not need
    try:
        quantization.quantize_static(
            graph,
            draft,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Gemm", "MatMul", "Relu"],
            nodes_to_exclude=sums,
            per_channel=True,
            reduce_range=True,  # or sums saturate on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        candidate = bundle.model_copy(update={"int8": File.adopt(draft, "int8")})
        rounded = Scorer(out, candidate, earlier=scorer)
    except Exception as error:  # a user's graph may be beyond it, and it raises many kinds
        why = f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
        say(f"The model is served in float32, since it could not be converted to int8: {why}")
        draft.unlink(missing_ok=True)
        return bundle
    finally:
        logging.disable(logging.NOTSET)
    after = scored(rounded, held)
    pairs = zip((quality, *quality.by_label.values()), (after, *after.by_label.values()), strict=True)
    costs = [(old.figures[name] - new.figures[name], name) for old, new in pairs if (name := merit_of(old.figures))]
    cost, name = max(costs, default=(INT8_LOSS, None))
    quality.figures |= {f"int8_{name}_loss": cost} if name else {}
    return candidate if cost < INT8_LOSS else bundle


def _telling_rows(labels: Array) -> int:
    """Those that do not have the commonest value: of two classes, the rarer one's."""
    counts = np.unique(labels[~np.isnan(labels)], return_counts=True)[1]
    return int(counts.sum() - counts.max(initial=0))


def _write_layer(out: Path, parts: Sequence[Mapping[str, Array]], dim: int) -> File:
    """An evicted key points to a last row of zeros, so that it scores as an unknown one and hides older rows."""
    count, evicted = (sum(len(part.get(name, ())) for part in parts) for name in ("keys", "evicted"))
    shapes = {
        "slots": ((index.slots_for(count + evicted) // 4 * 4, 2), np.int64),  # so that rows start on a cache line
        "rows": ((count + 1, dim), parts[0]["rows"].dtype),
    }
    layer, at = Layer(**create_arrays(draft := out / ".draft.safetensors", shapes)), 0
    for part in parts:
        for piece in pieces(len(part["keys"])):
            keys = part["keys"][piece].copy()
            index.insert(layer.slots, keys, np.arange(at + 1, at + len(keys) + 1))
            layer.rows[at : at + len(keys)] = part["rows"][piece]
            at += len(keys)
        if "evicted" in part:
            index.insert(layer.slots, part["evicted"].copy(), np.full(len(part["evicted"]), count + 1))
    return File.adopt(draft, "embeddings")


def _part(layer: Layer) -> dict[str, Array]:
    keys, entries = layer.slots[layer.slots[:, 1] != 0].T
    live = entries < len(layer.rows)
    return {"keys": keys[live], "rows": layer.rows[entries[live] - 1], "evicted": keys[~live]}


def _merged(newest_first: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    keys = np.concatenate([part[name] for part in newest_first for name in ("keys", "evicted")])
    live = np.concatenate([np.arange(len(p["keys"]) + len(p["evicted"])) < len(p["keys"]) for p in newest_first])
    rows, firsts = np.concatenate([part["rows"] for part in newest_first]), np.unique(keys, return_index=True)[1]
    kept = firsts[live[firsts]]
    return {"keys": keys[kept], "rows": rows[live.cumsum()[kept] - 1], "evicted": keys[firsts[~live[firsts]]]}
