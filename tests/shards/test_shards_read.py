"""Epochs, ranks, resuming and damage."""

import collections
import itertools
import json
import random
import shutil
import warnings
import zlib

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchpace as tp
from helpers import TESTS, results, script, torchrun
from torchpace.shards import ShardDataset, pack

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")

COUNT = 103


def sample_of(index):
    return {"index": index, "x": np.full(10_000, index, np.int32)}


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    samples = [sample_of(i) for i in range(COUNT)]
    pack(samples, folder, workers=0, compress=True, shard_bytes=50_000)
    return folder


@pytest.fixture
def damaged(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


def indices(loader):
    return [i for batch in loader for i in torch.as_tensor(batch["index"]).view(-1).tolist()]


def test_the_order_depends_on_the_seed_and_the_epoch_alone(packed):
    dataset = ShardDataset(packed, memory_bytes=1 << 21)
    first = indices(dataset)
    assert (len(dataset), sorted(first)) == (COUNT, list(range(COUNT)))
    with pytest.warns(RuntimeWarning, match=r"same order; call dataset.set_epoch\(epoch\)"):
        assert first == indices(dataset)
    assert first != indices(ShardDataset(packed, memory_bytes=1 << 21, seed=1))
    dataset.set_epoch(1)
    assert sorted(indices(dataset)) == sorted(first) and indices(dataset) != first


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_under_prefetch_see_each_new_epoch(packed, start):
    dataset = ShardDataset(packed, batch_size=8)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    loader = tp.prefetch(DataLoader(dataset, 8, **options), "cpu")
    epochs = []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loader)
        assert all(batch["x"][:, -1].equal(batch["index"].int()) for batch in batches)
        epochs.append(indices(batches))
    assert epochs[0] == epochs[2] != epochs[1]
    assert sorted(epochs[1]) == list(range(COUNT))


@pytest.mark.parametrize(("ranks", "workers"), [(2, 3), (7, 0), (7, 1), (150, 0)])
@pytest.mark.parametrize("drop_last", [False, True])
def test_ranks_get_equal_shares_that_cover_the_dataset(packed, ranks, workers, drop_last):
    shares = [
        list(DataLoader(dataset, 4, num_workers=workers))
        for rank in range(ranks)
        for dataset in [ShardDataset(packed, rank=rank, world_size=ranks, drop_last=drop_last)]
    ]
    assert len({tuple(len(batch["index"]) for batch in share) for share in shares}) == 1
    seen = collections.Counter(index for share in shares for index in indices(share))
    if drop_last:
        assert len(seen) == seen.total() == COUNT - COUNT % ranks
    else:
        assert (len(seen), seen.total()) == (COUNT, COUNT + -COUNT % ranks)


@pytest.mark.slow
def test_ddp_ranks_are_found_by_spawned_workers(packed, tmp_path):
    (tmp_path / "train.py").write_text(f"""
import json, os, torch, torch.distributed as dist
from torchpace.shards import ShardDataset
if __name__ == "__main__":
    dataset = ShardDataset({str(packed)!r})
    dist.init_process_group("gloo")
    del os.environ["RANK"]
    seen = []
    options = dict(num_workers=1, multiprocessing_context="spawn")
    for batch in torch.utils.data.DataLoader(dataset, 5, **options):
        dist.all_reduce(torch.ones(1))
        seen += batch["index"].tolist()
    json.dump(seen, open(f"{{dist.get_rank()}}.json", "w"))
    dist.destroy_process_group()
""")
    torchrun(2, "train.py", cwd=tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert (len(first), len(second), len({*first, *second})) == (52, 52, COUNT)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: tp.prefetch(loader, "cpu")])
def test_a_stateful_loader_resumes_mid_epoch_exactly(packed, workers, wrap):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader(epoch, **options):
        dataset = ShardDataset(packed, memory_bytes=1 << 20, **options)
        dataset.set_epoch(epoch)
        return wrap(stateful.StatefulDataLoader(dataset, 4, num_workers=workers))

    seen, current = [], loader(3)
    for count in (5, 9, None):
        seen += indices(itertools.islice(current, count))
        state = current.state_dict()
        current = loader(0)  # the epoch comes back with the state
        current.load_state_dict(state)
        if count == 5:
            other = loader(3, seed=9)
            other.load_state_dict(state)
            with pytest.raises(ValueError, match="seed was 0 and is now 9"):
                indices(other)
    assert seen == indices(loader(3))


@pytest.mark.slow
def test_under_each_trainer_a_warning_names_the_fix_and_the_fix_works(tmp_path):
    pack([{"index": index} for index in range(24)], tmp_path / "packed", workers=0)
    done = torchrun(2, TESTS / "scripts" / "shard_trainers.py", tmp_path / "packed", cwd=tmp_path)
    ranks, splits = results(done.stdout), "pass rank=0, world_size=1"
    for trainer, fix in (
        ("lightning", "set_epoch"),
        ("accelerate", splits),
        ("transformers", splits),
    ):
        assert any(fix in rank[f"under_{trainer} False"]["said"] for rank in ranks)
        first, second = (rank[f"under_{trainer} True"] for rank in ranks)
        epochs = [first["seen"][at : at + 12] + second["seen"][at : at + 12] for at in (0, 12)]
        assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and epochs[0] != epochs[1]
        assert len(first["seen"]) == 24 and not first["said"] + second["said"]


@pytest.mark.parametrize(("batch_size", "drop_last"), [(1, False), (8, False), (1, True)])
def test_a_trainer_is_warned_of_batches_past_len(packed, capfd, batch_size, drop_last):
    pytest.importorskip("lightning")
    options = {"num_workers": 2, "worker_init_fn": lambda _: warnings.simplefilter("error")}
    dataset = ShardDataset(packed, batch_size=batch_size)
    loader = DataLoader(dataset, 8, drop_last=drop_last, **options)
    is_longer, said = len(list(loader)) > len(loader), capfd.readouterr().err
    assert is_longer == (batch_size == 1 and not drop_last) == bool(said)
    assert not said or ("14 batches, but len(loader) is 13" in said and "batch_size=8" in said)


def test_a_transform_cannot_end_an_epoch_in_silence(packed):
    with pytest.raises(RuntimeError, match="the transform raised StopIteration"):
        list(ShardDataset(packed, transform=lambda sample: next(iter(()))))


def test_the_transform_runs_afresh_on_each_read(packed):
    dataset = ShardDataset(packed, shuffle=False, transform=lambda s: s["index"] + random.random())
    assert list(map(int, dataset)) == list(range(COUNT)) and list(dataset) != list(dataset)


def test_reading_ahead_stays_within_the_memory_cap(tmp_path):
    pack((np.full(1 << 20, i % 256, np.uint8) for i in range(400)), tmp_path, compress=True)
    done = script(
        """
        from helpers import resident_mb
        dataset = tp.shards.ShardDataset(sys.argv[1], memory_bytes=32 << 20)
        before = resident_mb()
        result(max(time.sleep(0.002) or resident_mb() for _ in dataset) - before)
        """,
        tmp_path,
    )
    assert 10 < done.result < 50


def outcomes(folder):
    """The samples that could be read, all checked, and the errors."""
    good, errors = [], []
    iterator = iter(ShardDataset(folder, shuffle=False))
    for index in range(COUNT):
        try:
            sample = next(iterator)
        except ValueError as error:
            errors.append(str(error))
        else:
            assert sample["index"] == index and (sample["x"] == sample_of(index)["x"]).all()
            good.append(index)
    return good, errors


@pytest.mark.parametrize(
    ("damage", "lost", "message"),
    [
        (lambda data: data[:2600] + bytes([data[2600] ^ 1]) + data[2601:], [26], "checksum"),
        (lambda data: data[:-4000], [48, 49], "truncated"),
        (None, list(range(25, 50)), "No such file"),
    ],
)
def test_damage_names_the_shard_and_the_sample(damaged, damage, lost, message):
    path = damaged / "shard-000001.tar"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    good, errors = outcomes(damaged)
    assert sorted(set(range(COUNT)) - set(good)) == lost
    assert f"shard-000001.tar, sample {lost[0]:09d}: " in errors[0] and message in errors[0]


def test_no_damage_anywhere_gives_wrong_data(damaged):
    rng, refused = random.Random(0), 0
    paths = [damaged / "index.bin"] * 3 + sorted(damaged.iterdir())
    for _ in range(200):
        path = rng.choice(paths)
        original = path.read_bytes()
        at = rng.randrange(len(original))
        path.write_bytes(original[:at] + rng.choice([b"", b"\xff" + original[at + 1 :]]))
        try:
            refused += bool(outcomes(damaged)[1])
        except ValueError as error:
            refused += str(error).startswith("ShardDataset")
        path.write_bytes(original)
    assert refused > 150


def test_huge_sizes_in_a_consistent_index_allocate_nothing(damaged):
    manifest = json.loads((damaged / "manifest.json").read_text())
    index = bytearray((damaged / "index.bin").read_bytes())
    table = manifest["blocks"] * 32
    index[16:32] = (25 * 0xFFFFFFFF).to_bytes(8, "little") + b"\xff" * 8
    for sample in range(25):
        index[table + 8 * sample : table + 8 * sample + 4] = b"\xff" * 4
    manifest["blocks_crc32"] = zlib.crc32(index[:table])
    (damaged / "index.bin").write_bytes(index)
    (damaged / "manifest.json").write_text(json.dumps(manifest))
    good, errors = outcomes(damaged)
    assert good == list(range(25, COUNT)) and "truncated" in errors[0]


def test_mistakes_get_errors_that_name_the_fix(damaged):
    with pytest.raises(FileNotFoundError, match=r"pass a folder that pack\(\) wrote"):
        ShardDataset(damaged.parent)
    with pytest.raises(ValueError, match="world_size must be an integer of at least 3"):
        ShardDataset(damaged, rank=2, world_size=2)
    path = damaged / "manifest.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="upgrade torchpace"):
        ShardDataset(damaged)
