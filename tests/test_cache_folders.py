"""Where a cache's files are: kept folders, jobs, hosts, bounds and forks."""

import fcntl
import multiprocessing
import os
import platform
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
import time
from pathlib import Path

import cached as data
import pytest
from cached import Made, Scaled, epoch, fetches, held, log, no_warning, temp, whole  # noqa: F401

from tensorcast import TensorcastError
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
cached = tc.CachedDataset(Numbers(), folder=sys.argv[1], version={factor})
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
def test_a_later_job_gets_the_items_unless_its_version_differs(tmp_path):
    together = [start(tmp_path / "kept") for _ in range(2)]
    assert [finish(job)[0] for job in together] == [44850] * 2
    later = [start(tmp_path / "kept", *each) for each in [(1, 0), (2, 0)]]
    assert [*map(finish, later)] == [(44850, True), (2 * 44850, False)]


def fill(folder, log, count=60, **options):
    "As a job would, from a process that has nothing open."
    cached = whole(Made(count, data.block, log), folder=folder, **options)
    assert all(x.equal(data.block(index)) for index, x in enumerate(epoch(cached)))
    return len(fetches(log))


def overwrite(file, start, length):
    with open(file, "r+b") as opened:
        opened.seek(start), opened.write(random.Random(start).randbytes(length))


DAMAGE = {
    "cut short": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "removed": os.unlink,
    "its head": lambda file: overwrite(file, 0, 9000),
    "all but its head": lambda file: overwrite(file, 8192, file.stat().st_size - 8192),
    "a few bytes": lambda file: overwrite(file, file.stat().st_size - 4000, 4),
}


@pytest.mark.parametrize("name", ["index.mdb", "*.values"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_only_a_refill(damage, name, tmp_path, log):
    assert fill(tmp_path / "kept", log) >= 60 > 5 > fill(tmp_path / "kept", log)
    (file,) = tmp_path.rglob(name)
    DAMAGE[damage](file)
    fill(tmp_path / "kept", log)
    assert fill(tmp_path / "kept", log) < 5


def test_a_key_that_leads_to_another_keys_value_is_a_miss(tmp_path, log):
    cached = whole(Made(60, data.block, log), folder=tmp_path / "kept")
    epoch(cached), epoch(cached), fetches(log)
    keys = [cached._fetch_cache.whole._key(index) for index in (7, 8)]
    with cached._fetch_cache.store.index.writing() as transaction:
        transaction.put(keys[0], transaction.get(keys[1]))
    assert (cached[7][0], 7 in fetches(log)) == (7, True)


def test_a_copied_folder_works(tmp_path, log):
    fill(tmp_path / "kept", log)
    shutil.copytree(tmp_path / "kept", tmp_path / "copy")
    (tmp_path / "copy/tensorcast-3").chmod(0o755)  # As `cp -r` leaves it
    assert fill(tmp_path / "copy", log) < 5


@pytest.mark.filterwarnings("ignore:.*is full")
@pytest.mark.parametrize(("first", "least"), [(None, 0), (8e6, 10)])
def test_a_lower_bound_holds_for_a_folder_that_is_there(first, least, tmp_path, log):
    fill(tmp_path / "kept", log, max_bytes=first)
    cached = whole(Made(60, data.block), folder=tmp_path / "kept", max_bytes=3e6)
    assert held(cached) >= least
    epoch(cached)
    assert 1e6 < sum(file.stat().st_size for file in tmp_path.rglob("*.*")) <= 3e6


def test_a_folder_of_format_2_is_refilled_and_its_files_go(tmp_path):
    with tarfile.open(Path(__file__).with_name("stored") / "294da9b/folder.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    for each in tmp_path.rglob("*"):
        os.chown(each, os.getuid(), os.getgid())
    cached = whole(range(5), folder=tmp_path / "kept")
    assert (epoch(cached), held(cached)) == ([*range(5)], 5)
    assert [each.name for each in (tmp_path / "kept").iterdir()] == ["tensorcast-3"]


@pytest.mark.parametrize("ending", [signal.SIGSTOP, signal.SIGKILL])
def test_a_job_that_is_suspended_or_killed_in_a_write_holds_up_no_other(ending, tmp_path, log):
    def interrupted():
        cached = whole(Made(60, data.block, log), folder=tmp_path / "kept")
        epoch(cached, sampler=range(40))
        with cached._fetch_cache.store.index.writing() as transaction:
            transaction.put(cached._fetch_cache.whole._key(41), b"half")
            os.kill(os.getpid(), ending)

    (job := multiprocessing.Process(target=interrupted)).start()
    os.waitid(os.P_PID, job.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT), fetches(log)
    try:
        assert fill(tmp_path / "kept", log) in ([60] if ending == signal.SIGSTOP else [21, 22])
    finally:
        job.kill(), job.join()
    fill(tmp_path / "kept", log)
    assert fill(tmp_path / "kept", log) < 5


def test_a_write_that_is_skipped_does_not_make_the_cache_full():
    cached = whole(Made(9, data.block))
    with open(cached._fetch_cache.store.index.file) as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        assert len(epoch(cached)) == 9
    assert "0 items, 0 bytes, not full" in repr(cached)
    epoch(cached)
    assert held(cached) == 9


def test_an_open_that_failed_is_said_once_and_tried_again():
    cached = whole(Scaled(9))
    index = cached._fetch_cache.store.index
    index.remove(), index.file.mkdir()
    with data.said() as said:
        assert epoch(cached, num_workers=1) == epoch(cached) == list(range(9))
    assert ["cannot be opened" in each for each in said] == [True]
    index.file.rmdir(), epoch(cached)
    assert held(cached) == 9


def test_what_no_job_uses_goes_to_stay_within_the_bound_and_nothing_else(tmp_path, log):
    (kept := tmp_path / "kept").mkdir(0o755)
    (mine := kept / ("a" * 24)).mkdir(0o700)
    for count in (30, 31, 32, 33):
        fill(kept, log, count, max_bytes=12e6), time.sleep(0.02)
        assert sum(file.stat().st_size for file in kept.rglob("*.*")) <= 12e6
    assert [fill(kept, log, count, max_bytes=12e6) < 5 for count in (33, 30)] == [True, False]
    assert mine.exists()


def test_many_writers_lose_nothing():
    cached = whole(Made(600, data.block))
    assert [x[0] for x in epoch(cached, num_workers=6)] == [*range(600)]
    epoch(cached)
    assert ([x[0] for x in epoch(cached)], held(cached)) == ([*range(600)], 600)


@pytest.mark.filterwarnings("ignore:.*is full")
def test_a_version_that_is_in_use_is_not_removed(tmp_path, log):
    epoch(living := whole(Made(30, data.block, log), folder=tmp_path / "kept", max_bytes=4e6))
    fill(tmp_path / "kept", log, max_bytes=4e6)
    fetches(log), epoch(living)
    assert len(fetches(log)) < 3


def test_the_folders_are_private(temp, tmp_path):
    mask = os.umask(0)
    try:
        epoch(dataset := whole([1], name="train", folder=tmp_path / "kept"))
    finally:
        os.umask(mask)
    made = [x for x in [*temp.rglob("*"), *tmp_path.rglob("*")] if not x.is_symlink()]
    assert {each.stat().st_mode & 0o077 for each in made} == {0}
    job = dataset._fetch_cache.store.folder.job
    del dataset
    job.mkdir(), job.chmod(0o777)
    with pytest.raises(TensorcastError, match="other users have access"):
        whole([1])
    job.rmdir(), (temp / "mine").mkdir(0o700), job.symlink_to(temp / "mine")
    with pytest.raises(TensorcastError, match="cannot keep a cache"):
        whole([1])
    (tmp_path / "kept").chmod(0o777)
    with pytest.raises(TensorcastError, match="other users can write"):
        whole([1], folder=tmp_path / "kept")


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
    whole([1])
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
    ours = folders.Folder("", None, tmp_path)
    OTHERS["host"](monkeypatch)
    assert ours.path != folders.Folder("", None, tmp_path).path


def test_all_caches_share_the_default_bound(monkeypatch, temp):
    monkeypatch.setattr(folders, "_default_bound", lambda: 5e6)
    caches = [whole(Made(20 + n, data.block)) for n in range(3)]
    with data.said() as said:
        [epoch(each) for each in caches]
    assert sum(file.stat().st_size for file in temp.rglob("*.*") if file.is_file()) <= 5e6
    assert ["is full" in each for each in said] == [True]


def test_workers_are_forked_while_a_thread_reads():
    def read():
        while not stop.is_set():
            cached.__getitems__(range(0, 200, 3))

    cached, stop = whole(Made(200, data.block), lambda x: x[0].item()), threading.Event()
    (thread := threading.Thread(target=read)).start()
    try:
        for _ in range(8):
            assert epoch(cached, num_workers=2, timeout=60) == list(range(200))
    finally:
        stop.set(), thread.join()
