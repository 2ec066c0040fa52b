"""Where a cache's files are: kept folders, jobs, hosts, bounds and forks."""

import multiprocessing
import os
import platform
import random
import subprocess
import sys
import threading
from pathlib import Path

import cached as data
import psutil
import pytest
from cached import Made, Scaled, epoch, fetches, log, no_warning, temp  # noqa: F401

from tensorcast import CachedDataset, TensorcastError
from tensorcast._cache import folders

JOB = """
import os, sys, torch, tensorcast as tc
from torchvision import transforms
NAMES = {{"cat", "dog", "hen", "fox"}}
class Scale:
    def __call__(self, x): return x * {factor}
class Numbers(torch.utils.data.Dataset):
    def __init__(self):
        self.y, self.names = torch.arange(300), set(NAMES)
        self.transform = transforms.Compose([Scale()])
    def __len__(self): return 300
    def __getitem__(self, i): os.write(2, b"."); return self.transform(self.y[i] + len(NAMES) - 4)
cached = tc.CachedDataset(Numbers(), folder=sys.argv[1])
loader = torch.utils.data.DataLoader(cached, 32, num_workers={workers})
print(sum(batch.sum().item() for batch in loader))
"""


def start(folder, factor=1, workers=0):
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-c",
        JOB.format(factor=factor, workers=workers),
        folder,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(job):
    "Its sum, and whether it fetched only to check."
    out, errors = job.communicate()
    assert job.returncode == 0, errors
    return int(out), errors.count(".") < 20


@pytest.mark.slow
def test_a_later_job_gets_the_items_unless_its_code_differs(tmp_path):
    together = [start(tmp_path / "kept") for _ in range(2)]
    assert [finish(job)[0] for job in together] == [44850] * 2
    later = [start(tmp_path / "kept", *each) for each in [(1, 0), (2, 0)]]
    assert [*map(finish, later)] == [(44850, True), (2 * 44850, False)]


def fill(folder, log, count=60, **options):
    "As a job would, from a process that has nothing open."
    cached = CachedDataset(Made(count, data.block, log), folder=folder, **options)
    assert all(x.equal(data.block(index)) for index, x in enumerate(epoch(cached)))
    return len(fetches(log))


def overwrite(file, start, length):
    with open(file, "r+b") as opened:
        opened.seek(start), opened.write(random.Random(start).randbytes(length))


DAMAGE = {
    "cut short": lambda file: os.truncate(file, 1_000_000),
    "emptied": lambda file: os.truncate(file, 0),
    "removed": os.unlink,
    "its head": lambda file: overwrite(file, 0, 9000),
    "all but its head": lambda file: overwrite(file, 8192, file.stat().st_size - 8192),
    "a few bytes": lambda file: overwrite(file, 3_000_000, 4),
    "its locks": lambda file: overwrite(file.with_name("lock.mdb"), 0, 500),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_only_a_refill(damage, tmp_path, log):
    assert fill(tmp_path / "kept", log) >= 60 > 5 > fill(tmp_path / "kept", log)
    (file,) = tmp_path.rglob("data.mdb")
    DAMAGE[damage](file)
    fill(tmp_path / "kept", log)
    assert fill(tmp_path / "kept", log) < 5


def test_a_job_that_is_killed_in_a_write_leaves_its_items(tmp_path, log):
    def die():
        cached = CachedDataset(Made(60, data.block, log), folder=tmp_path / "kept")
        epoch(cached, sampler=range(40))
        writing = cached._cache.store.env.begin(write=True)
        writing.put(b"41", b"half"), os.kill(os.getpid(), 9)

    (job := multiprocessing.Process(target=die)).start(), job.join(), fetches(log)
    assert 20 <= fill(tmp_path / "kept", log) <= 20 + 8 + 2


def test_old_versions_go_to_stay_within_the_bound_and_nothing_else(tmp_path, log):
    (kept := tmp_path / "kept").mkdir(0o755)
    (mine := kept / ("a" * 24)).mkdir(0o700)
    for count in (30, 31, 32, 33):
        fill(kept, log, count, max_bytes=8e6)
        assert sum(file.stat().st_size for file in kept.rglob("data.mdb")) <= 8e6
    assert [fill(kept, log, count, max_bytes=8e6) < 5 for count in (33, 32, 30)] == [
        True,
        True,
        False,
    ]
    assert mine.exists()


@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_version_that_is_in_use_is_not_removed(tmp_path, log):
    epoch(living := CachedDataset(Made(30, data.block), folder=tmp_path, max_bytes=4e6))
    fill(tmp_path, log, max_bytes=4e6)
    assert "30 items" in repr(living)


def test_the_folders_are_private(temp, tmp_path):
    mask = os.umask(0)
    try:
        epoch(dataset := CachedDataset([1], name="train", folder=tmp_path / "kept"))
    finally:
        os.umask(mask)
    made = [x for x in [*temp.rglob("*"), *tmp_path.rglob("*")] if not x.is_symlink()]
    assert {each.stat().st_mode & 0o077 for each in made} == {0}
    job = dataset._cache.folder.path.parent
    del dataset
    job.mkdir(), job.chmod(0o777)
    with pytest.raises(TensorcastError, match="other users have access"):
        CachedDataset([1])
    job.rmdir(), (temp / "mine").mkdir(0o700), job.symlink_to(temp / "mine")
    with pytest.raises(TensorcastError, match="cannot keep a cache"):
        CachedDataset([1])
    (tmp_path / "kept").chmod(0o777)
    with pytest.raises(TensorcastError, match="other users can write"):
        CachedDataset([1], folder=tmp_path / "kept")


OTHERS = {
    "torchrun": lambda patch: patch.setenv("TORCHELASTIC_RUN_ID", "2"),
    "srun": lambda patch: patch.setenv("SLURM_STEP_ID", "2"),
    "arguments": lambda patch: patch.setattr(sys, "argv", ["train.py", "--fold", "2"]),
    "script": lambda patch: patch.setattr(sys.modules["__main__"], "__file__", "b.py", False),
    "host": lambda patch: patch.setattr(platform, "node", lambda: "another"),
}


@pytest.mark.parametrize("other", OTHERS)
def test_another_job_or_host_does_not_share_a_name(other, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_ID", "1")
    first, rank = (folders.Folder("train", None) for _ in range(2))
    OTHERS[other](monkeypatch)
    assert first.path == rank.path != folders.Folder("train", None).path


def test_another_hosts_folder_is_not_swept(temp):
    (theirs := temp / "tensorcast-cache-0a1b2c3d-job").mkdir(0o700)
    CachedDataset([1])
    assert theirs.exists()


def test_hosts_are_kept_apart_in_a_folder_on_a_network(tmp_path, monkeypatch):
    (mounts := tmp_path / "mounts").write_text(
        "a / ext4 rw\nb:/x /my\\040data nfs4 rw\nc /my\\040data/ssd xfs rw\n"
    )
    local = [
        folders.is_local(Path(each), mounts) for each in ("/tmp", "/my data/x", "/my data/ssd/x")
    ]
    assert local == [True, False, True]
    monkeypatch.setattr(folders, "is_local", lambda path: False)
    ours = folders.Folder(None, None, tmp_path)
    OTHERS["host"](monkeypatch)
    assert ours.items != folders.Folder(None, None, tmp_path).items


def test_all_caches_share_the_default_bound(monkeypatch, temp):
    monkeypatch.setattr(folders, "_default_bound", lambda: 5e6)
    caches = [CachedDataset(Made(20 + n, data.block)) for n in range(3)]
    with data.said() as said:
        [epoch(each) for each in caches]
    assert sum(file.stat().st_size for file in temp.rglob("data.mdb")) <= 5e6
    assert ["of 22 items" in each for each in said] == [True]


def test_a_small_cache_maps_little():
    epoch(cached := CachedDataset([1, 2, 3]))
    assert (
        0
        < sum(
            m.size
            for m in psutil.Process().memory_maps()
            if str(cached._cache.store.path) in m.path
        )
        < 1e6
    )


def test_a_cache_that_cannot_be_opened_says_so_once(tmp_path):
    cached = CachedDataset(Scaled(9))
    repr(cached)
    store = cached._cache.store
    store.clear(), os.symlink("missing/database", store.link)
    with data.said() as said:
        assert epoch(cached, num_workers=1) == epoch(cached) == list(range(9))
    assert ["cannot be opened" in each for each in said] == [True]


def test_workers_are_forked_while_a_thread_reads():
    def read():
        while not stop.is_set():
            cached.__getitems__(range(0, 200, 3))

    cached, stop = CachedDataset(Made(200, data.block), lambda x: x[0].item()), threading.Event()
    (thread := threading.Thread(target=read)).start()
    try:
        for _ in range(8):
            assert epoch(cached, num_workers=2, timeout=60) == list(range(200))
    finally:
        stop.set(), thread.join()
