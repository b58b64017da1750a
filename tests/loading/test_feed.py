"""The loaders' streams, the pool of workers, and the memory that they share."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
import torch
from scipy import stats
from torchvision.datasets.folder import default_loader

from dare_domainbed.devices import CPU
from dare_domainbed.errors import UserError
from dare_domainbed.loading import feed as feed_module
from dare_domainbed.loading.budget import LIMIT_VARIABLE
from dare_domainbed.loading.feed import Feed
from dare_domainbed.loading.inputs import DomainRows, ImageFiles, bare_rgb
from dare_domainbed.loading.loaders import ScoringLoader, TrainingLoader, plan_in_order
from dare_domainbed.loading.recipes import recipe_of
from dare_domainbed.notices import warn, warnings_kept
from support import photos

AUGMENTING = recipe_of(photos.augmenting_transform(16))
PLAIN = photos.plain_transform(16)
ALL = DomainRows(0, range(30))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    return photos.saved_blotches(tmp_path_factory.mktemp("images"), 30, 120, 90)


def feed_of(samples, n_workers, reader=bare_rgb):
    domains = [ImageFiles(samples, reader, recipe) for recipe in (AUGMENTING, recipe_of(PLAIN))]
    return Feed(domains, n_workers)


def joined(batches):
    return torch.cat([images for images, _ in batches])


EARLIER_CHILDREN = set()


@pytest.fixture(autouse=True)
def _note_earlier_children():
    """A script that another test ran in this process keeps its workers until it is collected."""
    EARLIER_CHILDREN.update(multiprocessing.active_children())


def workers():
    return {child.pid for child in set(multiprocessing.active_children()) - EARLIER_CHILDREN}


def test_a_stream_depends_on_neither_workers_nor_budget_nor_other_loaders(samples, monkeypatch):
    streams = []
    for n_workers, gigabytes in [(0, "1"), (1, "0"), (3, "0.00003"), (2, "1")]:
        monkeypatch.setenv(LIMIT_VARIABLE, gigabytes)
        with feed_of(samples, n_workers) as feed:
            training = iter(TrainingLoader(feed, ALL, 70, "0 training", CPU))
            first = next(training)
            for _ in range(n_workers):
                next(iter(ScoringLoader(feed, ALL, 8, "0 scoring", CPU)))
            streams.append(joined([first, *islice(training, 3)]))
            assert (feed.held_bytes > 0) == (gigabytes != "0")
    assert all(torch.equal(stream, streams[0]) for stream in streams)
    assert len(streams[0].unique(dim=0)) == len(streams[0])


def test_a_position_is_all_of_a_loaders_state_and_a_name_its_seed(samples):
    state = torch.get_rng_state()
    with feed_of(samples, 1) as feed:
        loaders = [TrainingLoader(feed, ALL, 4, name, CPU) for name in ("0", "0", "1")]
        unbroken = joined(islice(loaders[0], 5))
        assert loaders[0].position == 5
        loaders[1].position = 3
        assert torch.equal(joined(islice(loaders[1], 2)), unbroken[12:])
        assert not torch.equal(joined(islice(loaders[2], 5)), unbroken)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("weights", [None, [0.5, 0.0, 0.25, 0.25]], ids=["even", "weighted"])
def test_training_rows_are_drawn_with_replacement_by_their_weights(samples, weights):
    rows = DomainRows(0, [7, 3, 20, 11])  # There are fewer than a batch.
    plan = TrainingLoader(feed_of(samples, 0), rows, 40, "0", CPU, weights).plan()
    drawn = [wanted.row for batch in islice(plan, 100) for wanted in batch]
    chances = dict(zip(rows.numbers, weights or [0.25] * 4, strict=True))
    pairs = Counter(zip(drawn[::2], drawn[1::2], strict=True))
    expected = [2000 * chances[first] * chances[second] for first, second in pairs]
    assert stats.chisquare(list(pairs.values()), expected).pvalue > 1e-3


def test_scoring_gives_each_row_once_in_a_new_order_with_stocks_own_floats(samples):
    rows = DomainRows(1, range(5, 25))
    stock = torch.stack([PLAIN(default_loader(path)) for path, _ in samples])
    orders = []
    with feed_of(samples, 2) as feed:
        loader = ScoringLoader(feed, rows, 8, "0", CPU)
        for _ in range(2):  # The second pass is of held images.
            batches = list(loader)
            assert [len(labels) for _, labels in batches] == [8, 8, 4]
            assert len(loader) == 3
            order = [
                (stock == image).flatten(1).all(1).nonzero().item() for image in joined(batches)
            ]
            assert sorted(order) == list(rows.numbers)
            assert torch.cat([y for _, y in batches]).tolist() == [samples[n][1] for n in order]
            orders.append(order)
    assert orders[0] != orders[1]


def test_a_training_domain_is_augmented_afresh_at_each_scoring(samples):
    with feed_of(samples, 0) as feed:
        loader = ScoringLoader(feed, DomainRows(0, [4]), 64, "0", CPU)
        assert not torch.equal(joined(loader), joined(loader))


def test_batches_are_fresh_contiguous_floats(samples):
    with feed_of(samples, 1) as feed:
        stream = iter(TrainingLoader(feed, ALL, 4, "0", CPU))
        images, labels = next(stream)
        kept = images.clone()
        list(islice(stream, 80))  # Every slot is used again.
    assert torch.equal(images, kept)
    assert (images.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert images.view(4, -1).shape == (4, 3 * 16 * 16)


def test_a_batch_may_be_larger_than_all_of_the_slots(samples):
    with feed_of(samples, 1) as feed:
        [(images, _)] = feed.batches(plan_in_order([DomainRows(1, range(30))] * 80, 2400, ""), CPU)
    assert torch.equal(images[:30], images[-30:])
    assert len(images[:30].unique(dim=0)) == 30


def test_workers_share_what_any_of_them_has_decoded(tmp_path):
    samples = photos.saved_blotches(tmp_path, 30)
    with feed_of(samples, 3) as feed:
        list(ScoringLoader(feed, ALL, 30, "0", CPU))  # That is one task, for one worker.
        for path, _ in samples:
            os.remove(path)
        assert len(joined(islice(TrainingLoader(feed, ALL, 200, "0", CPU), 2))) == 400
        assert len(workers()) == 3


def test_batches_are_made_while_the_parent_does_something_else(samples, tmp_path):
    def noting(image):
        (tmp_path / Path(image.filename).name).touch()
        return image

    with feed_of(samples, 1, noting) as feed:
        batches = iter(ScoringLoader(feed, ALL, 5, "0", CPU))
        next(batches)
        wait_until(lambda: len(list(tmp_path.iterdir())) >= 15)


def shared_bytes(pids):
    """Give the size of each anonymous shared map, with a page that several have counted once."""
    by_inode = Counter()
    for pid in pids:
        inode = None
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            words = line.split()
            if not words[0].endswith(":"):
                inode = words[4] if "/dev/zero" in line else None
            elif inode and words[0] == "Pss:":
                by_inode[inode] += 1024 * int(words[1])
    return by_inode


def test_at_ten_times_the_images_memory_stays_within_the_budget(tmp_path, monkeypatch):
    samples = photos.saved_blotches(tmp_path, 10, 44, 44)
    budget = 1_000_000  # There is room for 170 images.
    monkeypatch.setenv(LIMIT_VARIABLE, str(budget / 1e9))
    measured = {}
    for n_images in (150, 1500):
        earlier = shared_bytes([os.getpid()])
        with feed_of(samples * (n_images // 10), 2) as feed:
            for _ in ScoringLoader(feed, DomainRows(0, range(n_images)), 64, "0", CPU):
                pass
            maps = shared_bytes({os.getpid(), *workers()})
            measured[n_images] = sum(maps[inode] for inode in maps.keys() - earlier.keys())
            assert 150 * 44 * 44 * 3 < feed.held_bytes <= budget
    slots_and_index = 300_000
    assert 0.8 * budget < measured[150] < measured[1500] < budget + slots_and_index


def test_holding_stops_when_the_budget_falls(samples, monkeypatch):
    monkeypatch.setattr(feed_module, "_SECONDS_BETWEEN_BUDGETS", 0)
    with feed_of(samples, 0) as feed:
        list(ScoringLoader(feed, DomainRows(0, range(10)), 5, "0", CPU))
        held = feed.held_bytes
        feed.reserved = 10**15
        list(ScoringLoader(feed, ALL, 5, "0", CPU))
        assert feed.held_bytes == held > 0


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_unreadable_image_is_named(samples, tmp_path, n_workers):
    (tmp_path / "bad.jpg").write_text("no picture")
    feed = feed_of([*samples[1:], (str(tmp_path / "bad.jpg"), 0)], n_workers)
    with feed, pytest.raises(UserError, match=r"bad\.jpg cannot be read.*--read_images"):
        list(ScoringLoader(feed, ALL, 8, "0", CPU))
    assert not workers()


def test_a_readers_warning_reaches_the_parent(samples):
    def warning(image):
        warn("It is dark.")
        return image

    with feed_of(samples, 1, warning) as feed, warnings_kept() as said:
        list(ScoringLoader(feed, DomainRows(0, [0]), 8, "0", CPU))
    assert said == ["It is dark."]


@pytest.mark.parametrize("while_busy", [False, True])
def test_a_dead_worker_is_an_error_and_no_hang(samples, while_busy):
    def dying(image):
        if while_busy and image.filename == samples[20][0]:
            os.kill(os.getpid(), signal.SIGKILL)
        return image

    with feed_of(samples, 2, dying) as feed:
        list(ScoringLoader(feed, DomainRows(0, range(10)), 4, "0", CPU))
        if not while_busy:
            os.kill(min(workers()), signal.SIGKILL)
        with pytest.raises(UserError, match=r"killed by signal 9.*out of memory"):
            list(islice(TrainingLoader(feed, ALL, 4, "0", CPU), 10_000))
        assert not workers()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_killed_job_leaves_no_worker_and_never_used_dev_shm(samples):
    def job(connection):
        feed = feed_of(samples, 3)
        stream = iter(TrainingLoader(feed, ALL, 4, "0", CPU))
        next(stream)
        connection.send(workers())
        for _ in stream:
            pass

    def in_dev_shm(pid):
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
        return {line for line in lines if "/dev/shm" in line}

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=job, args=[theirs])
    process.start()
    try:
        assert ours.poll(30)
        pids = ours.recv()
        assert sum(map(is_running, pids)) == 3
        assert all(in_dev_shm(pid) <= in_dev_shm(os.getpid()) for pid in (process.pid, *pids))
    finally:
        process.kill()
        process.join()
    wait_until(lambda: not any(map(is_running, pids)))
