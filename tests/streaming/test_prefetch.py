import collections
import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

import xkern

torch = pytest.importorskip("torch")

Pair = collections.namedtuple("Pair", "left right")
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 3, 4, 5), np.uint8)


def loaders():
    return [thread for thread in threading.enumerate() if thread.name == "xkern-prefetch"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loader_is_normalised_in_order_every_epoch(device, workers):
    data = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.arange(10))
    loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=workers)
    mean, std = np.array([10.0, 20, 30]), np.array([2.0, 4, 5])
    batches = xkern.prefetch(loader, device, mean=mean, std=std.tolist())
    assert len(batches) == 3
    expected = ((IMAGES - mean[:, None, None]) / std[:, None, None]).astype(np.float32)
    for _ in range(2):
        images, labels = map(torch.cat, zip(*batches, strict=True))
        assert images.device.type == labels.device.type == device
        np.testing.assert_allclose(images.cpu().numpy(), expected, rtol=1e-6, strict=True)
        assert labels.tolist() == list(range(10))


def test_channels_last_and_half_precision(device):
    last = IMAGES.transpose(0, 2, 3, 1)
    (got,) = xkern.prefetch([last], device, std=[1, 2, 4], channel_axis=-1, dtype=torch.float16)
    np.testing.assert_array_equal(got.cpu(), (last / [1, 2, 4]).astype(np.float16), strict=True)


def test_structure_and_types_are_kept(device):
    half = torch.tensor([1.5], dtype=torch.bfloat16)
    swapped = np.arange(3, dtype=">i4")[::-1]
    batch = {"name": "a", "x": Pair([IMAGES, 3], (half, None)), "y": swapped, "z": np.array(["b"])}
    batch |= {"empty": np.zeros((0, 2)), "scalar": np.float32(2), "there": half.to(device)}
    (got,) = xkern.prefetch([batch], device)
    assert list(got) == list(batch) and got["name"] == "a" and got["z"].tolist() == ["b"]
    (images, three), (moved, none) = got["x"]
    assert type(got["x"]) is Pair and (three, none) == (3, None)
    np.testing.assert_array_equal(images.cpu(), IMAGES, strict=True)
    assert torch.equal(moved, half.to(device)) and torch.equal(got["there"], moved)
    assert got["y"].tolist() == [2, 1, 0]
    assert got["empty"].shape == (0, 2) and got["scalar"].tolist() == 2


@pytest.mark.parametrize("library", [np, torch])
def test_a_reused_buffer_is_copied_and_never_written(device, library):
    def reusing():
        buffer = library.zeros(300_000, dtype=library.float32)
        for _ in range(20):
            buffer += 1
            yield buffer

    batches = xkern.prefetch(reusing(), device, mean=1)
    assert not hasattr(batches, "__len__")
    assert [x.unique().tolist() for x in list(batches)] == [[at] for at in range(20)]


def test_an_error_arrives_after_the_batches_before_it(device):
    def failing():
        yield from IMAGES[:3]
        raise KeyError("the fourth")

    seen = []
    with pytest.raises(KeyError, match="the fourth"):
        for batch in xkern.prefetch(failing(), device, depth=8):
            seen.append(batch)
    assert len(seen) == 3 and not loaders()


def test_leaving_early_stops_the_loading(device):
    counter = itertools.count()
    for batch in xkern.prefetch(map(np.int64, counter), device, depth=3):
        if batch == 4:
            break
    assert not loaders()
    assert 5 <= next(counter) <= 5 + 3


def test_leaving_early_does_not_wait_for_a_stuck_source(device, monkeypatch):
    monkeypatch.setattr("xkern._streaming.prefetch._PATIENCE_SECONDS", 0.01)
    stuck, freed = threading.Event(), threading.Event()

    def source():
        yield 0
        stuck.set()
        freed.wait(60)
        yield from (1, 2)

    batches = xkern.prefetch(source(), device)
    for _ in batches:
        stuck.wait(60)
        break
    assert loaders()
    freed.set()
    assert list(batches) == [2]


def test_a_reused_mapping_and_its_text_are_copied(device):
    class Record(collections.abc.MutableMapping):
        def __init__(self):
            self.fields = {}

        __getitem__ = property(lambda self: self.fields.__getitem__)
        __setitem__ = property(lambda self: self.fields.__setitem__)
        __delitem__ = property(lambda self: self.fields.__delitem__)
        __iter__ = property(lambda self: self.fields.__iter__)
        __len__ = property(lambda self: self.fields.__len__)

    def reusing():
        record = Record()
        record.update(x=np.zeros(1), name=np.array(["-"]))
        for at in range(3):
            record["x"][0], record["name"][0] = at, str(at)
            yield record

    batches = list(xkern.prefetch(reusing(), device))
    assert [(x["x"].item(), x["name"].item()) for x in batches] == [(0, "0"), (1, "1"), (2, "2")]


def test_it_loads_while_the_consumer_works(device):
    reached = threading.Event()

    def source():
        yield from IMAGES[:2]
        reached.set()

    batches = iter(xkern.prefetch(source(), device))
    next(batches)
    assert reached.wait(60)


def test_a_batch_is_freed_without_the_collector(device):
    gc.disable()
    try:
        seen = [weakref.ref(x["image"]) for x in xkern.prefetch([{"image": IMAGES}] * 9, device)]
        assert [reference() for reference in seen] == [None] * 9
    finally:
        gc.enable()


def test_an_empty_loader_yields_nothing(device):
    assert list(xkern.prefetch([], device)) == []


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        ({"loader": 3}, TypeError),
        ({"device": ["cpu", "cpu"]}, ValueError),
        ({"device": "cuda:99"}, ValueError),
        ({"depth": 0}, ValueError),
        ({"std": [1, 0, 1]}, ValueError),
        ({"mean": [1, 2]}, ValueError),
        ({"mean": "zero"}, TypeError),
        ({"dtype": "int32"}, TypeError),
    ],
    ids=str,
)
def test_bad_arguments_are_named(keywords, error):
    with pytest.raises(error, match=f"^{next(iter(keywords))} "):
        list(xkern.prefetch(**{"loader": [IMAGES], "device": "cpu", **keywords}))


@pytest.mark.gpu
def test_a_slow_consumer_stream_sees_each_batch_in_flat_memory():
    source = [np.full(1 << 16, at, np.uint8) for at in range(100)]
    batches, consumer = xkern.prefetch(source, "cuda", mean=0), torch.cuda.Stream()
    held = []
    with torch.cuda.stream(consumer):
        for _ in range(40):
            seen = []
            for batch in batches:
                torch.cuda._sleep(500_000)
                seen.append(torch.stack(batch.aminmax()))
            assert torch.stack(seen).tolist() == [[at, at] for at in range(100)]
            held.append(torch.cuda.memory_allocated())
    assert max(held[5:]) <= max(held[:5]) + (1 << 20)
