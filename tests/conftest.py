import gc
import os
import signal
import threading

from tests.hub_server import TOKEN, HubServer

gc.disable()  # Until the tests are collected. Garbage collection takes a third of the libraries' import time.

# Before any Hugging Face import: no test may need the network, and none can reach the real Hub.
HUB = HubServer()
os.environ.update(HF_HUB_OFFLINE="1", HF_EVALUATE_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
os.environ.update(HF_ENDPOINT=HUB.url, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_ETAG_TIMEOUT="10", HF_HUB_DOWNLOAD_TIMEOUT="10")  # The defaults, whatever the shell has set.

import huggingface_hub
import pytest
from hypothesis import settings

from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    # A shell starts a background job with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def freeze_live_objects():
    """Hide earlier modules' objects from garbage collections and from `gc.get_objects`."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def skip_fsync_and_forced_gc():
    with tiny.disable_fsync_and_forced_gc():
        yield


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """The directory of a tiny random checkpoint of each family."""
    root = tmp_path_factory.mktemp("checkpoints")
    return {family: tiny.save_checkpoint(family, root / family) for family in tiny.FAMILIES}


@pytest.fixture(scope="session")
def scaled_init_vit_path(tmp_path_factory):
    """Default learning rates assume a pretrained model: larger weights, and features that separate images."""
    return tiny.save_checkpoint("vit", tmp_path_factory.mktemp("scaled-init"), initializer_range=0.15, hidden_size=32)


@pytest.fixture(scope="session")
def color_dataset():
    return tiny.make_color_dataset()


@pytest.fixture(scope="session")
def color_dataset_directory(color_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("colors")
    for name, split in color_dataset.items():
        split.to_parquet(directory / f"{name}.parquet")
    return str(directory)


@pytest.fixture
def make_config(checkpoints, tmp_path):
    """A function that builds the config of a short run on a tiny model."""
    from hf_cflat import ContinualConfig

    def build(family="vit", output_name="run", **changes):
        paths = {"model_name_or_path": checkpoints[family], "output_dir": str(tmp_path / output_name)}
        return ContinualConfig(
            **tiny.SHORT_RUN_SETTINGS | paths | tiny.get_small_method_options(changes.get("method")) | changes
        )

    return build


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty mock Hub, which the real client talks to."""
    assert huggingface_hub.HfApi().endpoint == HUB.url
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("hub-cache")))
    HUB.reset()
    threading.Thread(target=HUB.serve_forever, args=[0.01], daemon=True).start()
    yield HUB
    HUB.shutdown()
