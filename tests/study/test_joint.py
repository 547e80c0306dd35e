from collections import Counter
from pathlib import Path

import pytest
from filelock import FileLock

from hf_cflat import ContinualLearner
from hf_cflat.cli import main
from hf_cflat.data import read_train_and_test, split_into_tasks
from hf_cflat.optim import NonFiniteGradient
from hf_cflat.serialization import read_json

TUNED_JOINT = "joint: {grid: {learning_rate: [1e-2, 1e-3, 1e-4, 1]}}"


@pytest.fixture
def scored_configs(trained_configs, monkeypatch):
    """Mocks training. Joint training is best at 1e-3 on validation data, and at 1e-2 on test data."""
    record_config = ContinualLearner.train

    def train(self):
        results, args = record_config(self), self.args
        if not args.merge_tasks:
            accuracy = {"none": 50, "turbo": 55}[args.rule] + args.seed
        elif args.learning_rate == 1:
            raise NonFiniteGradient("The loss is nan.")
        elif args.validation_fraction:
            accuracy = {1e-2: 60, 1e-3: 65, 1e-4: 62}[args.learning_rate]
        else:
            accuracy = {1e-2: 99, 1e-3: 70, 1e-4: 10}[args.learning_rate] + args.seed
        return results | {"last_accuracy": accuracy}

    monkeypatch.setattr(ContinualLearner, "train", train)
    return trained_configs


def read_report():
    main(["report", "out"])
    return Path("out/report/report.md").read_text(encoding="utf-8")


def count_images(tasks, split):
    """Counts each pair of an encoded image and its class name."""
    class_names = [name for task in tasks for name in task.class_names]
    return Counter(
        (image, class_names[label])
        for images in (getattr(task, split) for task in tasks)
        for image, label in zip(images.encoded(range(len(images))), images.labels, strict=True)
    )


def test_rate_is_selected_on_validation_data_and_gaps_are_paired(run_study, scored_configs):
    text = "seeds: [3, 5]\ngrid: {rule: [none, turbo]}\n" + TUNED_JOINT
    run_study(text)
    joint = [(args.learning_rate, args.seed, args.validation_fraction) for args in scored_configs if args.merge_tasks]
    assert joint == [*((rate, 3, 0.2) for rate in (1e-2, 1e-3, 1e-4, 1)), (1e-3, 3, 0), (1e-3, 5, 0)]
    page = read_report()
    assert "| 54.00 | baseline | -20.00 ± 0.00 |" in page and "| 59.00 | +5.00 ± 0.00 | -15.00 ± 0.00 |" in page
    assert "| 1e-2 | 60.00 | - | - |\n| 1e-3 | 65.00 | 2 | 74.00 |" in page and "| 1 | diverged | - | - |" in page
    run_study(text)
    assert len(scored_configs) == 10


def test_baseline_waits_for_a_tuning_run_of_another_process(run_study, scored_configs, capsys):
    text = "seeds: [3]\ngrid: {rule: [none]}\n" + TUNED_JOINT
    run_study(text, output_name="first")
    Path("out/runs").mkdir(parents=True)
    with FileLock(f"out/runs/.{Path(scored_configs[1].output_dir).name}.lock"):
        record = run_study(text)
    assert all(run.tuning for run in record.runs if run.joint) and "other processes: 1" in capsys.readouterr().err
    run_study(text)
    assert Path("out/study.json").read_bytes() == Path("first/study.json").read_bytes()


def test_each_workload_has_one_baseline_without_continual_settings(run_study, trained_configs):
    record = run_study("""
settings: {extends: short.yaml, rule: sam, max_steps: 3, weight_decay: 0.3, first_task: {learning_rate: 1}}
seeds: [0]
grid: {method: [icarl, wa], image_size: [16, 32]}
joint: {settings: {num_train_epochs: 7}, grid: {learning_rate: [1e-3]}}
""")
    joint = [args for args in trained_configs if args.merge_tasks]
    assert record.joint.axes == ["image_size"] and [args.image_size for args in joint] == [16, 32]
    for args in joint:
        assert (args.method, args.rule, args.memory_size) == ("finetune", "none", None) and args.max_steps != 3
        assert (args.num_train_epochs, args.weight_decay, args.learning_rate) == (7, 0.3, 1e-3) and not args.first_task
    assert "## Joint training, image_size=32" in read_report()


@pytest.mark.parametrize(
    ("task_settings", "train_count"),
    [("num_tasks: 2, classes_per_task: 2", 4 * 3), ("task_column: domain, task_order: [c, a]", 2 * 6 * 3)],
)
def test_baseline_has_the_images_of_the_cells(run_study, trained_configs, color_dataset, task_settings, train_count):
    for name, split in color_dataset.items():
        domains = ["abc"[row // 6 % 3] for row in range(len(split))]
        split.add_column("domain", domains).to_parquet(f"domains/{name}.parquet")
    settings = f"{task_settings}, label_column_name: kind, max_train_samples_per_class: 3"
    text = f"settings: {{{settings}}}\nseeds: [4]\ngrid: {{rule: [none]}}\njoint: {{grid: {{learning_rate: [1e-3]}}}}"
    run_study(text, "--dataset_name", str(Path("domains").absolute()))
    cell_tasks, joint_tasks = (
        split_into_tasks(*read_train_and_test(None, args, args.class_order_seed), args) for args in trained_configs
    )
    assert (len(cell_tasks), len(joint_tasks), len(joint_tasks[0].train)) == (2, 1, train_count)
    for split in ("train", "test"):
        assert count_images(joint_tasks, split) == count_images(cell_tasks, split)


def test_trained_baseline_beats_naive_fine_tuning(run_study, scaled_init_vit_path):
    record = run_study(
        """
settings: {num_tasks: 3, num_train_epochs: 4, per_device_train_batch_size: 12, bf16: false, learning_rate: 3e-3}
seeds: [0]
grid: {update: {naive: {method: finetune, rule: none}}}
joint: {grid: {learning_rate: [1e-2]}}
""",
        f"--model_name_or_path={scaled_init_vit_path}",
    )
    naive, joint = (run.metrics["last"] for run in record.runs)
    (results_path,) = Path().glob("out/runs/joint-*/results.json")
    assert [len(task["class_names"]) for task in read_json(results_path)["tasks"]] == [6]
    assert joint >= 90 and naive < joint
