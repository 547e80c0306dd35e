"""The benchmark's parts, on a tiny model and on a GPU where there is one. No test asserts on a model's speed."""

import os
import time
from functools import partial

import pytest
import torch
from torch.utils.data import default_collate
from transformers import AutoModelForImageClassification

from scripts.benchmark import feeding, inference, offline, passes, runs, steps
from scripts.benchmark.__main__ import main
from scripts.benchmark.baseline import load_baseline
from scripts.benchmark.timing import format_ratio, run_interleaved
from scripts.benchmark.workload import Workload


@pytest.fixture
def workload(checkpoints, color_dataset_directory):
    sources = {"model_name_or_path": checkpoints["vit"], "dataset_name": color_dataset_directory}
    return Workload("tiny", sources | {"per_device_train_batch_size": 8, "num_train_epochs": 1}, turn_count=2)


def test_ratio_covers_all_turns_and_quartiles_cover_single_turns():
    assert format_ratio([1, 2, 3, 4, 50], [1, 1, 1, 1, 10]) == "4.29 (2.00-4.00)"


def test_each_participant_takes_the_passes_of_its_rule(workload):
    expected = {"upstream": "1.00", "infty:cflat": "4.00", "trainer:sam": "2.00", "loop:gam": "4.00"}
    reference, *rows = steps.measure_steps(workload.replace_settings(max_passes=4), list(expected))
    assert {row[1]: row[2] for row in rows} == expected
    assert reference[1] == "learner:turbo" and 1 < float(reference[2]) < 4


@pytest.mark.parametrize("settings", [{"lora_rank": 2}, {"method": "ease"}], ids=str)
def test_the_baseline_trains_only_the_learners_adapters(workload, settings):
    settings = {"method": "finetune", "max_steps": 1} | settings
    with workload.create_config(**settings) as args, load_baseline(args) as (model, images):
        model(**default_collate([images[0], images[1]])).loss.backward()
        names = [name for name, weight in model.named_parameters() if weight.grad is not None]
    is_adapter = ["lora_" in name or "adapter_sets" in name for name in names]
    assert is_adapter.count(False) == 2 < is_adapter.count(True)  # The head has two tensors.


def test_each_inference_call_is_compared_with_a_pipeline(workload):
    rows = inference.measure_inference(workload)
    assert [row[1] for row in rows if row[3]] == ["feature extraction", "evaluate", "predict, fp32"]


def test_failed_participant_does_not_stop_the_others(monkeypatch, capsys):
    # DINOv2's job fails before its participants start.
    save_checkpoint = offline.save_random_checkpoint
    monkeypatch.setattr(
        offline, "save_random_checkpoint", lambda name, root: save_checkpoint(name.replace("small", "absent"), root)
    )
    flags = "--offline --sizes cpu --parts steps --only ViT-Ti DINOv2 --batch_size 2 --image_size 16 --turns 2"
    assert main([*flags.split(), "--participants", "trainer:absent", "upstream"]) == 1
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    reference, failed, upstream, failed_job = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:])
    assert failed[2].startswith("failed: InputError: rule='absent'") and failed_job[1].startswith("failed: ")
    assert upstream[:3] == ["ViT-Ti/16, 16 px, batch 2", "upstream", "1.00"] and reference[4] and upstream[5]


def exit_in_first_turn(timer):
    timer.wait_for_turn()
    os._exit(1)


def sleep_in_each_turn(seconds, timer):
    for _ in range(2):
        timer.wait_for_turn(unit_count=2)
        time.sleep(seconds)
    timer.wait_for_turn(unit_count=2)
    return 7


def test_participant_that_exits_is_dropped():
    participants = {"exits": exit_in_first_turn, "finishes": partial(sleep_in_each_turn, 0.1)}
    exits, finishes = run_interleaved(participants, turn_count=2, timeout=200).values()
    assert (exits.error, finishes.error, finishes.return_value) == ("The process exited", None, 7)
    assert len(finishes.seconds) == 2 and min(finishes.seconds) >= 0.05


def test_participant_that_hangs_times_out():
    results = run_interleaved({"hangs": partial(sleep_in_each_turn, 60)}, turn_count=2, timeout=0.5)
    assert results["hangs"].error == "No response in 0.5 s"


@pytest.mark.parametrize(
    ("model_id", "published_millions"),
    [(offline.TIMM_VIT.format("base"), 85.8), (offline.DINOV2_SMALL, 22.1), (offline.RESNET_50, 23.5)],
)
def test_offline_architectures_have_the_published_sizes(model_id, published_millions):
    config, _ = offline.create_architecture(model_id)
    with torch.device("meta"):
        model = AutoModelForImageClassification.from_config(config)
    assert model.num_parameters() / 1e6 == pytest.approx(published_millions, abs=0.06)


def test_runs_and_epochs_are_timed_in_turns(workload, tmp_path):
    feeding.write_large_images(workload, tmp_path / "images", 10, (300, 200))
    (feeding_row,) = feeding.measure_feeding(workload.replace_settings(dataset_name=str(tmp_path / "images")))
    (run_row,) = runs.measure_runs(workload.replace_settings(method="memo"))
    assert (len(feeding_row), len(run_row)) == (len(feeding.HEADER), len(runs.HEADER)) and 1 < float(run_row[2]) < 4


def test_turbo_needs_four_extra_copies_of_the_weights_and_cflat_two(workload, monkeypatch):
    monkeypatch.setitem(passes._MATRIX_SIZES, "cpu", 64)
    *_, (_, _, memory) = passes.measure_passes(workload)
    copies = {rule: float(count) for rule, count in map(str.split, memory.split(", "))}
    assert copies == pytest.approx({"turbo": 4, "cflat": 2}, abs=0.3)  # The RNG state is 0.2 of so small a model.
