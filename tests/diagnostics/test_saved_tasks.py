import json
import shutil
from copy import deepcopy

import pytest
import torch

from hf_cflat import ContinualLearner, GradientDiagnostics
from hf_cflat.cli import main
from hf_cflat.diagnostics import flatness
from hf_cflat.formats.diagnostics import FLATNESS, GRADIENTS
from hf_cflat.methods import METHODS
from tests import tiny

QUICK_SETTINGS = {"num_images": 4, "ascent_steps": 1, "trace_probes": 2, "slice_points": 3}
QUICK_FLAGS = [f"--{name}={value}" for name, value in QUICK_SETTINGS.items()]


@pytest.fixture(autouse=True)
def loosen_lanczos_tolerance(monkeypatch):
    monkeypatch.setattr(flatness, "LANCZOS_VECTORS", 4)
    monkeypatch.setattr(flatness, "LANCZOS_TOLERANCE", 0.2)


@pytest.mark.parametrize(
    ("family", "method"), [*(("vit", method) for method in METHODS), ("timm_vit", "ease"), ("resnet", "memo")]
)
def test_every_methods_saved_task_can_be_measured(make_config, tmp_path, family, method):
    # The classes overlap. On separable ones, an LDA head's loss and sharpness round to 0.
    color_dataset = tiny.make_color_dataset(names={f"gray {level}": (level,) * 3 for level in range(100, 104)})
    args = make_config(family, method=method, num_tasks=2, classes_per_task=2, max_steps=1, warmup_steps=0)
    ContinualLearner(args, [GradientDiagnostics(1)]).train(color_dataset)
    assert method == "simplecil" or GRADIENTS.read(tmp_path / "run", 0)["records"][0]["g"]["norm"] > 0
    learner = ContinualLearner.from_pretrained(tmp_path / "run/task-1", use_cpu=True)
    before = deepcopy(learner.model)
    metrics = learner.flatness(color_dataset, **QUICK_SETTINGS, all_weights=family == "timm_vit")
    assert metrics["sharpness"] > 0 and metrics["top_eigenvalue"] > 0
    assert metrics["slice"]["losses"][1][1] == metrics["loss"] != metrics["slice"]["losses"][0][0]
    included = [weight for weight in before.parameters() if weight.requires_grad or family == "timm_vit"]
    assert metrics["num_weights"] == sum(map(torch.numel, included))
    tiny.assert_same_weights(learner.model, before)
    for weight, original in zip(learner.model.parameters(), before.parameters(), strict=True):
        assert weight.requires_grad == original.requires_grad


def test_the_metrics_do_not_depend_on_batch_size_or_activation_checkpointing(make_config, color_dataset, tmp_path):
    learner = ContinualLearner(make_config(num_tasks=1, max_steps=2, activation_checkpointing=True))
    learner.train(color_dataset)
    batched = learner.flatness(color_dataset, **QUICK_SETTINGS, images_per_pass=3)
    expected = ContinualLearner.from_pretrained(tmp_path / "run/task-0", use_cpu=True).flatness(
        color_dataset, **QUICK_SETTINGS
    )
    for key in ("loss", "sharpness", "top_eigenvalue", "trace"):
        assert batched[key] == pytest.approx(expected[key], rel=1e-3)


def test_the_commands_fill_the_report_and_do_not_modify_the_tasks(
    checkpoints, color_dataset_directory, tmp_path, capsys
):
    run, data = tmp_path / "run", ["--dataset_name", color_dataset_directory, "--use_cpu"]
    train = ["train", "--model_name_or_path", checkpoints["vit"], *data, "--num_tasks=2", "--max_steps=5"]
    train += ["--per_device_train_batch_size=4", "--bf16=false", "--rule=none", "--output_dir", str(run)]
    main(train)
    moved_task = tmp_path / "moved"
    shutil.move(run / "task-1", moved_task)
    run_settings = (run / "run.json").read_bytes()
    main([*train, "--gradient_diagnostics"])
    tiny.assert_same_tasks(run / "task-1", moved_task)
    assert (run / "run.json").read_bytes() == run_settings
    assert b"diagnostics" not in (run / "task-1/learner.json").read_bytes()

    def run_flatness_command(task, *flags):
        capsys.readouterr()
        main(["flatness", "--model_name_or_path", str(task), *data, *QUICK_FLAGS, *flags])
        return json.loads(capsys.readouterr().out)

    task = tiny.read_files(run / "task-1")
    printed = run_flatness_command(run / "task-1", "--rho=0.1")
    assert printed["rho"] == 0.1 and printed.items() < FLATNESS.read(run, 1).items()
    assert run_flatness_command(moved_task, "--rho=0.1") == printed and not (tmp_path / "diagnostics").exists()
    for flag, cause in [
        (f"--output_dir={run}/task-1/more", "must not change"),
        (f"--output_dir={run}/run.json", "Cannot write to"),
        ("--slice_points=4", "an odd number"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run_flatness_command(run / "task-1", flag)
        assert cause in capsys.readouterr().err
    assert tiny.read_files(run / "task-1") == task
    main(["report", str(run)])
    assert {"drift-1.png", "qq-1.png", "landscape-1.png"} < set(tiny.read_files(run / "report"))
