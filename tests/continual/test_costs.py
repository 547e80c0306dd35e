"""Counts that decide the speed on a GPU, and that are the same on any machine."""

import multiprocessing
import re
import warnings
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import datasets
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from hf_cflat import ContinualLearner, InputError
from hf_cflat.continual import plan
from hf_cflat.continual.decoder_pool import DecoderPool
from hf_cflat.data import LabeledImages, image_codec, images, view_cache
from hf_cflat.data.views import ViewTransform
from hf_cflat.optim import RULES, RuleConfig, UpdateRule
from tests import tiny

DEFAULT_METHOD = {"method": "damped_lda", "memory_size": None}


class OperatorCounter(TorchDispatchMode):
    """Counts the operators that launch a kernel, outside a pass."""

    def __init__(self):
        super().__init__()
        self.counts, self.is_in_pass = Counter(), False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.name()] += not (function.is_view or self.is_in_pass)
        return function(*args, **kwargs or {})


def count_rule_operators(config, layer_count):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(layer_count)))
    optimizer = torch.optim.AdamW(model.parameters())
    rule, counter = UpdateRule(model, config, total_steps=100, optimizer=optimizer), OperatorCounter()

    def run_pass():
        counter.is_in_pass = True
        loss = (model(torch.randn(4, 3)) - torch.randn(4, 3)).square().mean()
        loss.backward()
        counter.is_in_pass = False
        return loss

    for _ in range(4):  # These allocate the buffers.
        rule.backward(run_pass)
        optimizer.step()
    with counter:
        for _ in range(4):
            rule.backward(run_pass)
    return +counter.counts, rule.counts


@pytest.mark.parametrize("settings", [*({"rule": rule} for rule in RULES), {"lean": 1}], ids=str)
def test_a_rules_operator_count_does_not_grow_with_the_tensor_count(settings):
    is_gated = settings.get("rule") in ("aesam", "cflat_plus")
    config = RuleConfig(
        **settings, **tiny.PUBLISHED_SETTINGS, trigger_threshold=-99, reuse_interval=3, sharpness_gate=not is_gated
    )
    (small_counts, _), (large_counts, step_counts) = (count_rule_operators(config, count) for count in (4, 50))
    assert small_counts == large_counts
    assert (step_counts.anchors + step_counts.shortcuts > 0) == (config.rule != "none")


def test_msam_reads_no_more_values_from_the_device_than_a_plain_step():
    plain_counts, msam_counts = (count_rule_operators(RuleConfig(rule), 4)[0] for rule in ("none", "msam"))
    assert msam_counts["aten::_local_scalar_dense"] == plain_counts["aten::_local_scalar_dense"] == 4


class StepRecorder(TrainerCallback):
    """Records a running count after each step."""

    def __init__(self, get_count):
        self.get_count, self.counts = get_count, []

    def on_step_end(self, *args, **kwargs):
        self.counts.append(self.get_count())

    def list_increments(self):
        return [after - before for before, after in pairwise(self.counts)]


# Only the first step triggers.
UNTRIGGERED = {"num_tasks": 1, "max_steps": 24, "logging_steps": 100, "trigger_threshold": 99, **DEFAULT_METHOD}


def test_a_step_that_does_not_trigger_reads_one_scalar(make_config, color_dataset):
    counter = OperatorCounter()
    recorder = StepRecorder(lambda: counter.counts["aten::_local_scalar_dense"])
    learner = ContinualLearner(make_config(**UNTRIGGERED, optim="sgd"), [recorder])
    with counter:
        learner.train(color_dataset)
    assert learner.history[0].counts.anchors == 1
    assert min(recorder.list_increments()) == 1 and Counter(recorder.list_increments())[1] >= 20


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_step_that_does_not_trigger_synchronizes_once_on_a_gpu(make_config, color_dataset, cuda_graphs):
    config = make_config(**UNTRIGGERED, use_cpu=False, bf16=True, cuda_graphs=cuda_graphs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recorder = StepRecorder(lambda: sum("synchronizing CUDA" in str(warning.message) for warning in caught))
        torch.cuda.set_sync_debug_mode("warn")
        try:
            ContinualLearner(config, [recorder]).train(color_dataset)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert set(recorder.list_increments()[5:]) == {1}


@pytest.fixture
def decoded_files(monkeypatch):
    files, decode = Counter(), ViewTransform.decode

    def record_files(transform, entries, labels):
        files.update(entry["bytes"] for entry in entries)
        return decode(transform, entries, labels)

    monkeypatch.setattr(ViewTransform, "decode", record_files)
    return files


def test_a_run_decodes_each_view_once_and_a_full_cache_changes_nothing(
    make_config, color_dataset, decoded_files, monkeypatch
):
    expected = ContinualLearner(make_config(**DEFAULT_METHOD))
    expected.train(color_dataset)
    assert len(decoded_files) == sum(color_dataset.num_rows.values()) and set(decoded_files.values()) == {1}

    decoded_files.clear()
    monkeypatch.setattr(view_cache, "MAX_CACHE_BYTES", 5 * 3 * tiny.SIZE**2)
    learner = ContinualLearner(make_config(output_name="small-cache", **DEFAULT_METHOD))
    learner.train(color_dataset)
    assert min(decoded_files.values()) == 1 < max(decoded_files.values())
    tiny.assert_same_weights(learner.model, expected.model)
    assert learner.history[-1].scores == expected.history[-1].scores


def test_evaluate_verifies_only_the_images_that_hashing_could_not_decode(make_config, tmp_path, monkeypatch):
    learner = ContinualLearner(make_config(method="simplecil", memory_size=None, num_tasks=1))
    learner.train(tiny.make_color_dataset())
    directory = Path(tiny.write_class_directories(tmp_path / "test-images", ["green", "red"], seed=1))
    (directory / "red/3.png").write_bytes(b"corrupt")
    verified_files, find_error = [], images._find_decode_error
    monkeypatch.setattr(images, "_find_decode_error", lambda file: verified_files.append(file) or find_error(file))
    with pytest.raises(InputError, match=r"red/3\.png.*Replace or remove"):
        learner.evaluate(directory)
    assert verified_files == [b"corrupt"]


def test_a_run_starts_one_worker_pool_and_ends_it(make_config, color_dataset, monkeypatch):
    processes, start = [], multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda self: processes.append(self) or start(self)
    )
    config = make_config(dataloader_num_workers=2, dataloader_multiprocessing_context="fork", **DEFAULT_METHOD)
    ContinualLearner(config).train(color_dataset)
    assert [process.is_alive() for process in processes] == [False, False]


@pytest.mark.parametrize("holdout_strategy", ["content", "index"])
def test_planning_decodes_each_image_once(make_config, color_dataset, monkeypatch, holdout_strategy):
    files, read_header = Counter(), image_codec._read_header
    monkeypatch.setattr(image_codec, "_read_header", lambda file: files.update([file]) or read_header(file))
    plan.plan_run(make_config(holdout_strategy=holdout_strategy), color_dataset, None)
    assert len(files) == sum(color_dataset.num_rows.values()) and set(files.values()) == {1}


def test_a_second_learn_into_a_run_loads_one_model_and_logs_one_plan(make_config, color_dataset, monkeypatch, caplog):
    learner = ContinualLearner(make_config(method="simplecil", memory_size=None, num_tasks=1))
    learner.train(tiny.filter_by_labels(color_dataset, [0, 1]))
    learner.learn(tiny.filter_by_labels(color_dataset, [2]))
    one_image = tiny.filter_by_labels(color_dataset, [3])["train"].select([0])
    load_state = Mock(wraps=plan.load_state)
    monkeypatch.setattr(plan, "load_state", load_state)
    for _ in range(2):  # The second call repeats the first, so the plan that it logs is the speculative one.
        caplog.clear()
        load_state.reset_mock()
        learner.learn(one_image)
        assert re.findall(r"Task (\d) has no test images", caplog.text) == ["2"] and load_state.call_count == 1


def test_with_workers_the_main_process_decodes_no_image_and_results_are_equal(make_config, color_dataset, monkeypatch):
    def train_and_evaluate(name, worker_count):
        settings = {"dataloader_num_workers": worker_count, "method": "finetune", "memory_size": None, "num_tasks": 1}
        learner = ContinualLearner(make_config(output_name=name, **settings))
        learner.train(color_dataset)
        mixed_dataset = datasets.concatenate_datasets([color_dataset["train"].select(range(9)), color_dataset["test"]])
        return learner.history[-1].scores, learner.evaluate(mixed_dataset)

    decoded_files, read_header = [], image_codec._read_header
    monkeypatch.setattr(image_codec, "_read_header", lambda file: decoded_files.append(file) or read_header(file))
    actual = train_and_evaluate("workers", 2)
    assert not decoded_files
    assert actual == train_and_evaluate("serial", 0) and decoded_files


def test_a_worker_reports_each_missing_file_by_name(make_config, tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(20)]
    with DecoderPool(make_config(dataloader_num_workers=2)) as pool:
        missing = LabeledImages.from_entries([{"bytes": None, "path": path} for path in paths], [0] * 20)
        with pytest.raises(InputError, match=r"^Cannot read \S+/0\.png \(No such file.* and 10 more"):
            missing.compute_hashes(range(20), pool.map)


def test_a_run_compiles_once_whatever_its_task_sizes(make_config, color_dataset):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    train = color_dataset["train"].select(range(65))
    config = make_config(torch_compile_backend="eager", per_device_train_batch_size=7, **DEFAULT_METHOD)
    ContinualLearner(config).train(type(color_dataset)(train=train, test=color_dataset["test"]))
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_subsets_and_rebuilt_exemplars_keep_their_ids():
    images, other = LabeledImages.from_encoded([b"a", b"b"], [0, 1]), LabeledImages.from_encoded([b"b"], [0])
    assert (images + other).select([2, 0]).ids.tolist() == images.ids[::-1].tolist()
    assert len({*LabeledImages(images.table, images.labels).ids, *images.ids}) == 4
