import errno
import io
import multiprocessing
import os
import signal
import time
from concurrent.futures.process import BrokenProcessPool
from unittest.mock import patch

import numpy as np
import pytest
from transformers import TrainingArguments

from hf_cflat import InputError
from hf_cflat.continual.decoder_pool import DEFAULT_PREFETCH_FACTOR, DecoderPool
from hf_cflat.continual.hardware import MAX_DEFAULT_WORKER_COUNT
from hf_cflat.continual.view_loader import ViewLoader
from hf_cflat.data import LabeledImages
from hf_cflat.data.views import ViewTransform
from tests.data.image_files import encode_image, make_noise

IMAGES = [make_noise(seed, (8, 8)) for seed in range(6)]


class FullFile(io.BytesIO):
    """A file on a disk that has room for three views."""

    has_partial_writes = False

    def write(self, data):
        if self.tell() < 3 * 3 * 8 * 8:
            return super().write(data)
        if self.has_partial_writes:
            return super().write(bytes(data)[:10])
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("has_partial_writes", [False, True])
def test_a_full_disk_frees_the_cache_and_changes_no_view(monkeypatch, has_partial_writes):
    file = FullFile()
    file.has_partial_writes = has_partial_writes
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: file)
    images = LabeledImages.from_encoded([encode_image(image, "PNG") for image in IMAGES], range(6))
    with ViewLoader.open(TrainingArguments(use_cpu=True)) as uncached, uncached.with_new_cache() as loader:
        for batches, expected_bytes in ([[0, 1]], 2 * 3 * 8 * 8), ([[1, 2, 2], [3, 0], [5, 1]], 0):
            for rows, views in zip(batches, loader.iterate_batches(images, batches, ViewTransform(8)), strict=True):
                assert np.array_equal(views.pixels.permute(0, 2, 3, 1), [IMAGES[row] for row in rows])
            assert len(file.getvalue()) == expected_bytes


@pytest.mark.parametrize("side", [224, 448])
def test_pending_views_of_the_default_pool_fit_the_shared_memory_of_a_container(side):
    images = LabeledImages.from_encoded([encode_image(IMAGES[0], "PNG")] * 20, [0] * 20)
    with (
        ViewLoader.open(TrainingArguments(use_cpu=True)) as loader,
        patch.object(ViewTransform, "decode", autospec=True, side_effect=ViewTransform.decode) as decode,
    ):
        (views,) = loader.iterate_batches(images, [range(20)], ViewTransform(side))
    job_bytes = max(len(call.args[1]) for call in decode.call_args_list) * views.pixels[0].nbytes
    assert (MAX_DEFAULT_WORKER_COUNT * DEFAULT_PREFETCH_FACTOR + 1) * job_bytes < 40 * 2**20


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_raises_and_does_not_hang():
    args = TrainingArguments(use_cpu=True, dataloader_num_workers=2, dataloader_multiprocessing_context="fork")
    with DecoderPool(args) as pool, pytest.raises(BrokenProcessPool, match="Lower dataloader_num_workers"):
        list(pool.map(kill_process, [()]))


@pytest.fixture
def started_workers(monkeypatch):
    """The processes that have started. The third one fails to."""
    processes, start = [], multiprocessing.process.BaseProcess.start

    def record_start(process):
        if len(processes) == 2:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        start(process)
        processes.append(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", record_start)
    yield processes
    for process in processes:
        process.kill()


@pytest.mark.oldest
@pytest.mark.parametrize(("worker_count", "error_type"), [(2, KeyboardInterrupt), (3, OSError)], ids=["jobs", "start"])
def test_an_error_kills_the_workers_without_waiting_for_their_jobs(started_workers, worker_count, error_type):
    def iterate_jobs():
        yield from [(5,)] * 2
        raise KeyboardInterrupt

    args = TrainingArguments(use_cpu=True, dataloader_num_workers=worker_count)
    with pytest.raises(error_type), DecoderPool(args) as pool:
        list(pool.map(time.sleep, iterate_jobs()))
    for process in started_workers:
        process.join(5)
    assert [process.exitcode for process in started_workers] == [-signal.SIGKILL] * 2


def test_an_unknown_start_method_is_rejected():
    args = TrainingArguments(use_cpu=True, dataloader_num_workers=1, dataloader_multiprocessing_context="frok")
    with pytest.raises(InputError, match="dataloader_multiprocessing_context"):
        DecoderPool(args)
