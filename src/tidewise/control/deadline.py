"""The cap on one request's cost (DCAF's MaxPower). It acts at once, while the price is still on its way."""

MARGIN = 0.05  # in targets: for writing the reply and for the client to read it
CAUTION = 0.25  # each ms of backlog costs this much more, for the requests still unseen in the socket
FAIR_SHARES = 4.0  # of the time left, a request may take this many equal shares with those waiting behind it
CROWDING = 1.3  # work under way shares the CPU with requests that come later, and ends that much later
MOST_STRETCH = 4.0  # blocks that share a core slow each other down, though a pool of threads bounds that
HANDLING_MS = 0.2  # about the least that a Python server spends on a request outside its knobs


def cap_ms(
    target_ms: float, left_ms: float, backlog_ms: float, behind: int, least_ms: float, excused: bool = True
) -> float:
    """The most that a request may spend on its remaining knobs, whose lowest tiers take `least_ms`.

    `left_ms` remains of its deadline, `backlog_ms` of the time gone was queueing, and `behind`
    requests are known to be waiting for it. One that is not `excused` hurries even when it is late already.
    """
    if left_ms < least_ms and excused:
        # No tier can save this one. It need only keep out of the way of the others.
        left_ms = target_ms / 2 - backlog_ms
    slack_ms = left_ms - MARGIN * target_ms - CAUTION * backlog_ms
    if behind:
        slack_ms = (slack_ms - behind * (least_ms + HANDLING_MS)) * min(1.0, FAIR_SHARES / (1 + behind))
    return slack_ms
