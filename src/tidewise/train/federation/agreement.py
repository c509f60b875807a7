"""What horizontal parties agree on before they learn, with no cell leaving any of them: scales, and shared keys."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Parser
from tidewise.train.federation.link import Link
from tidewise.train.federation.secure import LEAST_PARTIES, Aggregator, Contributor

LEAST_ROWS = 5  # of a party must have a key or a number, for it to count as one of those who have it
MAX_NUMBERS = 50_000_000  # in the shared table
BUCKETS = 16
MOMENT_BITS = 42  # the square of a float32's asinh is under 2**13
LEAST_SPREAD = 1e-5  # of the asinh; less is lost in rounding


def without_statistics(spec: Spec) -> Spec:
    """An inferred spec's centres, scales and bounds are a party's cells. This leaves the names and the kinds."""
    return _with_moments(spec, dict.fromkeys(spec.sources("number", "buckets"), (0.0, 1.0)))


def relay_scales(aggregator: Aggregator) -> None:
    """The coordinator's side of `with_common_scales`."""
    aggregator.add()
    aggregator.add()


def with_common_scales(spec: Spec, log: Log, contributor: Contributor) -> Spec:
    """Scales and bounds from the mean and the spread of each column's asinh, averaged over the parties in secret.

    A column that too few parties fill is left out, since the average would be theirs. Its keys are not shared either,
    so each party scales it by its own cells.
    """
    columns, parser = spec.sources("number", "buckets"), Parser(spec)
    counts, sums = np.zeros(len(columns)), np.zeros((2, len(columns)))
    for block in filter(None, log.blocks()):
        values = np.arcsinh(parser(block, np.arange(len(block))).numbers[:, : len(columns)])
        values[np.isinf(values)] = np.nan
        counts += (~np.isnan(values)).sum(0)
        sums += np.nansum(values, 0), np.nansum(values**2, 0)
    holders = contributor.sum(counts >= LEAST_ROWS)
    pooled = holders >= LEAST_PARTIES
    own = sums / counts.clip(1)
    average = contributor.sum(own * (pooled & (counts >= LEAST_ROWS)), bits=MOMENT_BITS) / holders.clip(1)
    means, squares = np.where(pooled, average, own)
    spreads = np.sqrt((squares - means**2).clip(0))
    spreads[spreads < LEAST_SPREAD] = 1.0
    return _with_moments(spec, dict(zip(columns, zip(means.tolist(), spreads.tolist(), strict=True), strict=True)))


def _with_moments(spec: Spec, moments: dict[str, tuple[float, float]]) -> Spec:
    def scaled(feature: Feature) -> Feature:
        if feature.kind not in ("number", "buckets"):
            return feature
        normal = NormalDist(*moments[feature.source])
        shares = [0.16, 0.5, 0.84] if feature.kind == "number" else (np.arange(1, BUCKETS) / BUCKETS).tolist()
        points = [float(f"{np.sinh(normal.inv_cdf(share)):.7g}") for share in shares]
        if feature.kind == "buckets":
            return feature.model_copy(update={"bounds": tuple(sorted(set(points)))})
        return feature.model_copy(update={"center": points[1], "scale": float(f"{(points[2] - points[0]) / 2:.4g}")})

    return spec.with_features(map(scaled, spec.features))


def assign_places(links: Sequence[Link], dim: int) -> int:
    """The coordinator's side of `shared_places`. Returns the number of shared keys."""
    offers = [link.receive()[1] for link in links]
    tags, holders = np.unique(np.concatenate([each["tags"][each["frequent"]] for each in offers]), return_counts=True)
    shared = tags[holders >= LEAST_PARTIES]
    if len(shared) * dim > MAX_NUMBERS:
        raise InputError(
            f"{len(shared):,} keys need more than {MAX_NUMBERS:,} numbers; lower dim, or use fewer features"
        )
    for link, offer in zip(links, offers, strict=True):
        places = np.where(np.isin(offer["tags"], shared), shared.searchsorted(offer["tags"]), -1)
        link.send({"shared": len(shared)}, places=places)
    return len(shared)


def shared_places(link: Link, contributor: Contributor, keys: Array, rows: Array) -> tuple[int, Array]:
    """The size of the shared table, and each key's place in it, or -1. `rows` is how many have each key.

    A key is shared if enough parties have it often. The change of one that two had would show each the other's.
    """
    order = (tags := contributor.tags(keys)).argsort()
    note, arrays = link.ask({}, tags=tags[order], frequent=rows[order] >= LEAST_ROWS)
    places = np.empty(len(keys), np.int64)
    places[order] = arrays["places"]
    if not ((places >= -1) & (places < note["shared"])).all():  # kernels check no bounds
        raise ConnectionError("the host gave places outside the shared table")
    return note["shared"], places
