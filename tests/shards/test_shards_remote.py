"""Shards behind a URL, and their cache."""

import contextlib
import pickle
import time

import numpy as np
import pytest
from torch.utils.data import DataLoader

from object_store import ObjectStore
from tars import write_tar
from torchpace.shards import ShardDataset, index, pack

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork"), pytest.mark.slow]

COUNT, SIZE = 120, 50_000
ALL = list(range(COUNT))


def bytes_of(number, seed=0):
    return np.random.default_rng([number, seed]).bytes(SIZE)


def numbers(samples, seed=0):
    found = list(samples)
    assert all(data == bytes_of(number, seed) for number, data in found)
    return [number for number, _ in found]


def packed_in(folder, seed=0):
    pack([(i, bytes_of(i, seed)) for i in ALL], folder, workers=0, shard_bytes=500_000)
    return folder


@pytest.fixture(scope="module")
def store():
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with contextlib.closing(ObjectStore()) as store:
            yield store


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return packed_in(tmp_path_factory.mktemp("shards"))


@pytest.fixture(scope="module")
def remote(store, local):
    url = store.upload(local, "packed")
    return lambda **options: ShardDataset(url, storage_options=store.options, **options)


def test_a_url_gives_what_the_folder_gives_and_a_rank_fetches_its_share(store, local, remote):
    options = {"rank": 1, "world_size": 4, "memory_bytes": 1 << 20}
    dataset = pickle.loads(pickle.dumps(remote(**options)))
    with store.link() as traffic:
        assert numbers(dataset) == numbers(ShardDataset(local, **options))
    assert traffic["bytes"] < 1.1 * SIZE * COUNT / 4


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_after_their_parent_has(remote, start):
    dataset = remote()
    assert sorted(numbers(dataset)) == ALL
    dataset.set_epoch(1)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context=start)
    assert sorted(numbers(loader)) == ALL


def test_dropped_connections_and_slow_replies_cost_no_sample(store, local, remote):
    with store.link(drop_every=3, stall_every=17, latency_s=0.03) as traffic:
        assert numbers(remote()) == numbers(ShardDataset(local))
    assert traffic["dropped"] > 8 and traffic["stalled"]


def test_a_reply_that_times_out_is_asked_for_again(store, remote):
    options = store.options | {"config_kwargs": {"read_timeout": 0.5}}
    with store.link(stall_every=9) as traffic:
        assert sorted(numbers(ShardDataset("s3://data/packed", storage_options=options))) == ALL
    assert traffic["stalled"]


def test_an_outage_that_outlasts_the_drivers_own_retries_is_waited_out(store, local, monkeypatch):
    cat_file, failures, pauses, sleep = type(store.files)._cat_file, [0] * 8, [], time.sleep

    async def failing(self, path, **options):
        if path.endswith("shard-000003.tar") and failures:
            raise OSError(f"down {failures.pop()}")
        return await cat_file(self, path, **options)

    monkeypatch.setattr(type(store.files), "_cat_file", failing)
    monkeypatch.setattr(time, "sleep", lambda s: pauses.append(s) or sleep(0.001))
    dataset = ShardDataset(store.upload(local, "outage"), storage_options=store.options)
    assert sorted(numbers(dataset)) == ALL
    assert len(pauses) == 8 and pauses[-1] > 30 * pauses[0]
    failures += [0] * 100
    dataset.set_epoch(1)
    with pytest.raises(ConnectionError, match=r"shard-000003.tar failed 14 times.*check the net"):
        list(dataset)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:9000] + b"damage" + data[9006:], "checksum"),
        (lambda data: data[:100_000], "truncated"),
        (None, "there is no"),
    ],
)
def test_damage_in_the_store_names_the_shard(store, local, change, message, tmp_path):
    url = store.upload(local, tmp_path.name)
    path = f"{url}/shard-000002.tar"
    store.files.pipe(path, change(store.files.cat(path))) if change else store.files.rm(path)
    with pytest.raises(ValueError, match=f"{path}, sample 0000000..: .*{message}"):
        list(ShardDataset(url, storage_options=store.options, cache_folder=tmp_path))


def test_mistakes_in_a_url_are_named(store):
    with pytest.raises(FileNotFoundError, match=r"s3://data/nothing has no manifest\.json"):
        ShardDataset("s3://data/nothing", storage_options=store.options)
    with pytest.raises(ValueError, match=r"s4://data: .*check the URL"):
        ShardDataset("s4://data")


@pytest.mark.parametrize("is_beside", [True, False])
def test_tars_in_a_store_are_indexed_where_they_lie(store, tmp_path, is_beside):
    for shard in range(3):
        write_tar(tmp_path / f"{shard}.tar", {f"{shard}_{i}.cls": b"%d" % i for i in range(5)})
    url = store.upload(tmp_path, tmp_path.name)
    into = None if is_beside else tmp_path / "index"
    with store.link(drop_every=4):
        assert index(url, into=into, storage_options=store.options) == 15
    dataset = ShardDataset(into or url, shuffle=False, storage_options=store.options)
    assert list(dataset) == [
        {"__key__": f"{shard}_{i}", "cls": b"%d" % i} for shard in range(3) for i in range(5)
    ]


def cached_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.block"))


@pytest.mark.parametrize(("cap", "most_fetched"), [(1 << 30, 0), (3_300_000, 0.6)])
def test_the_cache_spares_the_link_and_keeps_to_its_cap(store, remote, tmp_path, cap, most_fetched):
    dataset = remote(cache_folder=tmp_path, cache_bytes=cap)
    assert sorted(numbers(DataLoader(dataset, None, num_workers=2))) == ALL
    dataset.set_epoch(1)
    with store.link() as traffic:
        assert sorted(numbers(dataset)) == ALL
    assert traffic["bytes"] <= most_fetched * COUNT * SIZE and 0 < cached_bytes(tmp_path) <= cap


def test_a_damaged_cache_is_mended(store, remote, tmp_path):
    dataset = remote(shuffle=False, cache_folder=tmp_path)
    list(dataset)
    first, second, third, *_ = tmp_path.glob("*.block")
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:-5000])
    third.write_bytes(third.read_bytes()[:-5000] + bytes(5000))
    assert numbers(dataset) == ALL
    with store.link() as traffic:
        assert numbers(dataset) == ALL
    assert traffic["requests"] == 0


def test_a_new_pack_at_the_same_url_replaces_the_cached_one(store, tmp_path):
    cache = tmp_path / "cache"
    options = {"cache_folder": cache, "cache_bytes": 7_000_000, "storage_options": store.options}
    for seed in (0, 1):
        url = store.upload(packed_in(tmp_path / str(seed), seed), "again")
        dataset = ShardDataset(url, shuffle=False, **options)
        assert numbers(dataset, seed) == ALL
    with store.link() as traffic:
        list(dataset)
    assert traffic["requests"] == 0 and cached_bytes(cache) <= 7_000_000


def test_a_cache_that_cannot_be_written_costs_a_warning(remote, tmp_path):
    dataset = remote(cache_folder=tmp_path / "cache")
    (tmp_path / "cache").write_text("a file")
    with pytest.warns(RuntimeWarning, match="nothing more is cached in"):
        assert sorted(numbers(dataset)) == ALL


def test_a_mounted_folder_is_cached_too(tmp_path):
    dataset = ShardDataset(packed_in(tmp_path / "mount"), cache_folder=tmp_path / "cache")
    assert sorted(numbers(dataset)) == ALL
    for tar in (tmp_path / "mount").glob("*.tar"):
        tar.unlink()
    dataset.set_epoch(1)
    assert sorted(numbers(dataset)) == ALL
