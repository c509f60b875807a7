"""From verdicts on pairs to groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from tidewise.vision.duplicates.verdict import Verdict


def groups_of(count: int, verdicts: Mapping[tuple[int, int], Verdict]) -> list[list[int]]:
    """Every picture's group, lone ones too. Two groups join only if more of the pairs between them are copies than
    look-alikes. So a picture that fits both, such as a blank template or a grey copy, does not chain them."""
    members = {picture: [picture] for picture in range(count)}
    votes: dict[int, Counter[int]] = defaultdict(Counter)
    for (one, other), verdict in verdicts.items():
        if verdict in (Verdict.COPIES, Verdict.LOOK_ALIKES):
            votes[one][other] = votes[other][one] = 1 if verdict is Verdict.COPIES else -1
    links = sorted(pair for pair, verdict in verdicts.items() if verdict is Verdict.COPIES)
    links.sort(key=lambda pair: _disputes(votes[pair[0]], votes[pair[1]]))
    home = list(range(count))
    for link in links * 2:  # a link that was outvoted may win once its groups have grown
        small, large = sorted((home[link[0]], home[link[1]]), key=lambda group: len(members[group]))
        if small == large or votes[small][large] <= 0:
            continue
        for picture in members[small]:
            home[picture] = large
        members[large] += members.pop(small)
        for group, vote in votes.pop(small).items():
            del votes[group][small]
            if group != large:
                votes[group][large] = votes[large][group] = votes[large][group] + vote
    return sorted(sorted(group) for group in members.values())


def _disputes(these: Counter[int], those: Counter[int]) -> int:
    """Pictures that are a copy of one end of a link and a look-alike of the other, less those that are a copy of both.
    Undisputed links go first, so a picture that fits two groups joins the one that it fits more often."""
    common = these.keys() & those.keys()
    return -sum(these[picture] * those[picture] for picture in common if max(these[picture], those[picture]) > 0)
