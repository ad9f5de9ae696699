"""WebDataset tars that others wrote."""

import collections
import json
import pickle
import random
import subprocess
import tarfile

import pytest
from torch.utils.data import DataLoader

from tars import write_tar
from torchpace.shards import ShardDataset, index, pack

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

LONG = "/".join(["a folder.v2 " + "x" * 50] * 2)
FILES = {
    "0001.jpg": b"\xff\xd8 first",
    "0001.cls": b"",
    "train/猫 é.JPG": bytes(512),
    "train/猫 é.seg.png": bytes(513),
    "train/猫 é.txt.gz": b"left as it is",
    f"{LONG}/1.json": b"{}",
    "./dotted/2.bin": bytes(range(256)) * 300,
}
SAMPLES = [
    {"__key__": "0001", "jpg": b"\xff\xd8 first", "cls": b""},
    {"__key__": "train/猫 é", "jpg": bytes(512), "seg.png": bytes(513), "txt.gz": b"left as it is"},
    {"__key__": f"{LONG}/1", "json": b"{}"},
    {"__key__": "./dotted/2", "bin": bytes(range(256)) * 300},
]


def read(folder):
    return list(ShardDataset(folder, shuffle=False))


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_every_kind_of_header_gives_what_webdataset_gives(tmp_path, form):
    files = {"train": {"type": tarfile.DIRTYPE}, "README": b"no sample", **FILES}
    headers = {"comment": "for all"} if form == tarfile.PAX_FORMAT else None
    path = write_tar(tmp_path / "é.tar", files, format=form, pax_headers=headers)
    before = path.read_bytes(), path.stat().st_mtime_ns
    assert index(tmp_path) == 4
    assert read(tmp_path) == SAMPLES and type(read(tmp_path)[3]["bin"]) is bytes
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert json.loads((tmp_path / "torchpace-index.json").read_text())["version"] == 1
    theirs = pytest.importorskip("webdataset").WebDataset([str(path)], shardshuffle=False)
    assert [
        {k: v for k, v in s.items() if k in SAMPLES[i]} for i, s in enumerate(theirs)
    ] == SAMPLES


@pytest.mark.parametrize("form", ["gnu", "posix"])
def test_a_folder_that_the_tar_command_packed(tmp_path, form):
    long, latin = "n" * 200, b"caf\xe9".decode(errors="surrogateescape")
    names = [f"d/{long}.a", f"d/{long}.b", f"e/{latin}.a", f"e/._{latin}.a", "e/.DS_Store"]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(name[-1].encode())
    command = ["tar", "--sort=name", f"--format={form}", "-cf", "../all.tar", "d", "e"]
    subprocess.run(command, cwd=tmp_path / "in", check=True)
    (tmp_path / "._all.tar").write_bytes(b"\0\5\x16\7 of macOS")
    index(tmp_path)
    assert read(tmp_path) == [
        {"__key__": f"d/{long}", "a": b"a", "b": b"b"},
        {"__key__": f"e/{latin}", "a": b"a"},
    ]


@pytest.fixture
def uneven(tmp_path):
    numbers = iter(range(100))
    for shard, count in enumerate([1, 0, 70, 9, 20]):
        files = {f"{next(numbers)}.bin": bytes(40_000) for _ in range(count)}
        write_tar(tmp_path / f"{shard}.tar", files)
    assert index(tmp_path) == 100
    return tmp_path


def test_uneven_tars_are_split_exactly_and_resume(uneven):
    def share(rank):
        return pickle.loads(pickle.dumps(ShardDataset(uneven, rank=rank, world_size=4)))

    shares = [[s["__key__"] for s in DataLoader(share(r), None, num_workers=2)] for r in range(4)]
    assert [len(each) for each in shares] == [25] * 4
    assert collections.Counter(int(key) for each in shares for key in each) == dict.fromkeys(
        range(100), 1
    )
    first, second = iter(share(1)), iter(share(1))
    next(first)
    second.load_state_dict(first.state_dict())
    assert list(first) == list(second)


def test_a_tar_that_has_changed_is_noticed(uneven):
    data = bytearray((uneven / "3.tar").read_bytes())
    data[50_000] ^= 1
    (uneven / "3.tar").write_bytes(data)
    with pytest.raises(ValueError, match=r"3.tar, its sample 1: .*checksum.*shards.index again"):
        read(uneven)
    write_tar(uneven / "5.tar", {"new.bin": b""})
    with pytest.warns(
        RuntimeWarning, match="not in its index and will not be read, such as '5.tar'"
    ):
        ShardDataset(uneven)
    assert index(uneven) == len(read(uneven)) == 101


def test_splits_of_one_folder_are_indexed_elsewhere(tmp_path):
    (tmp_path / "tars" / "deep").mkdir(parents=True)
    for split in ("train", "val"):
        write_tar(tmp_path / "tars" / "deep" / f"{split}-0.tar", {f"{split}.txt": b""})
    with pytest.raises(FileNotFoundError, match=r'pass pattern="\*\*/\*.tar"'):
        index(tmp_path / "tars")
    for split in ("train", "val"):
        index(tmp_path / "tars", pattern=f"**/{split}-*.tar", into=tmp_path / split)
        assert read(tmp_path / split) == [{"__key__": split, "txt": b""}]
    assert len(list((tmp_path / "tars").rglob("*"))) == 3


@pytest.mark.parametrize("name", ["b.tar", "b.tar.gz", "b.tgz"])
@pytest.mark.parametrize("mode", ["w:gz", "w:xz", "w:bz2"])
def test_a_compressed_tar_is_refused(tmp_path, name, mode):
    write_tar(tmp_path / "a.tar", FILES), write_tar(tmp_path / name, FILES, mode)
    with pytest.raises(ValueError, match=f"{name}.* is compressed.*decompress it"):
        index(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: b"<html>Not found</html>", "it is no tar: it begins with b'<html>"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: data[:1024], "truncated"),
        (lambda data: data[:1700], "truncated"),
        (lambda data: data[:1030] + b"x" + data[1031:], "after byte 1,024 it is damaged"),
        (lambda data: data + data, "joined to another tar"),
    ],
)
def test_a_tar_that_would_lose_samples_is_refused(tmp_path, change, message):
    path = write_tar(tmp_path / "a.tar", {"1.a": b"1", "2.a": b"2"}, format=tarfile.GNU_FORMAT)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=f"shards.index: .*a.tar: .*{message}"):
        index(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.a", "2.a", "1.b"], "'1.b' lies apart .*tar --sort=name"),
        (["1.a", "1.a"], "holds '1.a' twice"),
        (["README"], "hold no samples"),
    ],
)
def test_files_that_make_no_samples_are_named(tmp_path, names, message):
    write_tar(tmp_path / "a.tar", [(name, b"") for name in names])
    with pytest.raises(ValueError, match=message):
        index(tmp_path)


def test_links_are_left_out_with_a_warning(tmp_path):
    write_tar(
        tmp_path / "a.tar", {"1.a": b"1", "2.a": {"type": tarfile.LNKTYPE, "linkname": "1.a"}}
    )
    with pytest.warns(RuntimeWarning, match="holds links.*'2.a'.*--dereference"):
        assert index(tmp_path) == 1


def test_a_pack_needs_no_index_and_other_tars_do(tmp_path):
    pack([1], tmp_path / "packed", workers=0)
    with pytest.raises(FileExistsError, match="needs no index"):
        index(tmp_path / "packed")
    write_tar(tmp_path / "a.tar", FILES)
    with pytest.raises(FileNotFoundError, match=r"call shards.index\(folder\)"):
        ShardDataset(tmp_path)


@pytest.mark.filterwarnings("ignore:.*holds links")
def test_a_damaged_tar_is_refused_or_read_as_tarfile_reads_it(tmp_path):
    rng, refused = random.Random(0), 0
    original = write_tar(tmp_path / "a.tar", dict(list(FILES.items())[:-1])).read_bytes()
    for _ in range(150):
        data = bytearray(original)
        data[rng.randrange(12_000)] = rng.choice(b"0179 \0\xff=")
        (tmp_path / "a.tar").write_bytes(data)
        try:
            index(tmp_path)
        except ValueError as error:
            refused += str(error).startswith("shards.index")
            continue
        with tarfile.open(tmp_path / "a.tar") as tar:
            expected = [tar.extractfile(entry).read() for entry in tar if "." in entry.name[-8:]]
        assert [v for s in read(tmp_path) for k, v in s.items() if k != "__key__"] == expected
    assert refused > 40


def test_a_tar_that_has_grown_gets_a_warning(tmp_path):
    write_tar(tmp_path / "a.tar", {"1.txt": b"1"})
    index(tmp_path)
    write_tar(tmp_path / "a.tar", {"2.txt": bytes(20_000)}, "a")
    with pytest.warns(RuntimeWarning, match="another size .*'a.tar'; call shards.index again"):
        ShardDataset(tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("pattern", "key"), [("**/*", "1"), (".copies/*.tar", "copy")])
def test_wildcards_take_neither_hidden_copies_nor_the_index(tmp_path, pattern, key):
    (tmp_path / ".copies").mkdir()
    write_tar(tmp_path / "a.tar", {"1.txt": b"1"})
    write_tar(tmp_path / ".copies/a.tar", {"copy.txt": b"1"})
    assert index(tmp_path, pattern=pattern) == index(tmp_path, pattern=pattern) == 1
    assert [sample["__key__"] for sample in ShardDataset(tmp_path)] == [key]


def test_a_file_that_was_updated_in_a_tar_is_no_sample_of_its_own(tmp_path):
    write_tar(tmp_path / "a.tar", [(name, b"x") for name in ("1.jpg", "1.cls", "2.jpg", "1.jpg")])
    with pytest.raises(ValueError, match=r"'1\.jpg' lies apart"):
        index(tmp_path)
