from tests.vision.drawings import page, product
from tidewise.vision import Describer, Detector
from tidewise.vision.pictures import find_pictures
from tidewise.vision.search.training import SearchJob
from tidewise.vision.text.labels import read_labels
from tidewise.vision.text.training import TextJob
from tidewise.vision.workers import Workers


def test_two_workers_read_apart_and_stay_alike(pages, products, backbone, tmp_path):
    """Both kinds on one Ray, since its start is most of the time. One worker has fewer batches of products."""

    def both(group, text, search):
        from tidewise.vision.search import training as searching
        from tidewise.vision.text import training as detecting

        seen, average = [], group.average

        def watched(module):
            own = [each.grad for each in module.parameters()][-1]
            seen.append((None if own is None else own.sum().item(), sum(p.sum().item() for p in module.parameters())))
            average(module)

        group.average, searching.BATCH = watched, 16
        detecting._learn(group, text)
        searching._learn(group, search)
        del group.average
        return group.gather(seen)

    text = TextJob(tmp_path / "text", read_labels(pages / "coco.json", print), 3, 96)
    search, notes = SearchJob(tmp_path / "search", find_pictures(products)[:40], "nextvlad", str(backbone), 2, 64), []
    search.pictures.extend(search.pictures[:8])
    first, second = Workers(2, note=notes.append).run(both, text, search)
    assert [weights for _, weights in first] == [weights for _, weights in second] and len(first) == 7
    assert all(one != other for (one, _), (other, _) in zip(first, second, strict=True)) and second[-1][0] is None
    assert any(note.startswith("Epoch 1 of 2") for note in notes)
    assert Detector(text.out).find(page(0)[0])[0].ndim == 2 and Describer(search.out).describe(product(0)).any()
