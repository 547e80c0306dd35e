"""Write `release-VERSION.tar.xz` with the installed `hf_cflat`: interrupted runs and their expected results.

Run it once for a release, with that release on `PYTHONPATH`, and never regenerate an archive:

    python tests/stored/generate.py tests/stored

An archive contains `models/`, `data/` and, for each case, `cases/NAME/` with:

- `run/`: the output directory of the interrupted run.
- `case.json`: the settings that were given, the checkpoint, and the step counts of the uninterrupted run.
- `expected.safetensors`: `pixel_values`, and the logits and final weights of the uninterrupted run.

All paths in the settings are relative to the archive's root. Augmentation is off and every batch is full, so the
expected weights depend neither on random crops nor on the handling of a short batch.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir, suppress
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import datasets
import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import save_file

import hf_cflat
from hf_cflat import ContinualConfig, ContinualLearner
from hf_cflat.methods import METHODS

IMAGE_SIZE = 8
COLORS = {"red": (220, 30, 30), "green": (30, 220, 30), "deep blue": (30, 30, 220), "écru": (220, 220, 220)}
PIXEL_VALUES = torch.randn(3, 3, IMAGE_SIZE, IMAGE_SIZE, generator=torch.Generator().manual_seed(0))
COMMON_SETTINGS = {
    "dataset_name": "data/all",
    "num_tasks": 2,
    "num_train_epochs": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 3e-3,
    "min_crop_area": 1.0,
    "horizontal_flip": False,
    "save_steps": 5,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}
METHOD_SETTINGS = {
    **{method: {"memory_size": 4} for method in ("replay", "icarl", "wa", "der", "memo", "derpp")},
    **{method: {"method_options": {"adapter_width": 2}} for method in ("ease", "aper", "fecam")},
    "dualprompt": {"method_options": {"general_blocks": 1, "expert_blocks": 1}},
    "coda_prompt": {"method_options": {"prompted_blocks": 2, "components_per_task": 2}},
    "ranpac": {"method_options": {"adapter_width": 2, "projection_width": 16}},
}
METHODS_WITH_OWN_MODULES = ("der", "memo", "l2p", "ease", "ranpac")
METHODS_THAT_SKIP_TRAINING = ("simplecil", "ranpac", "aper", "fecam")


@dataclass
class Case:
    """One interrupted run. A setting of None is left unset. With `learn_settings`, task 1 is a call of `learn`."""

    method: str | None
    backbone: str = "vit"
    overrides: dict = field(default_factory=dict)
    learn_settings: dict | None = None
    interrupted_task: int = 1

    def build_settings(self, output_directory):
        settings = {"output_dir": output_directory, "model_name_or_path": f"models/{self.backbone}"}
        settings |= {"method": self.method} | COMMON_SETTINGS | METHOD_SETTINGS.get(self.method, {}) | self.overrides
        return {name: value for name, value in settings.items() if value is not None}


class InterruptAfterCheckpoint(hf.TrainerCallback):
    def __init__(self, task_index):
        self.directory_name = f"task-{task_index}"

    def on_step_begin(self, args, state, control, **kwargs):
        if Path(args.output_dir).name == self.directory_name and state.global_step > args.save_steps:
            raise KeyboardInterrupt


def list_cases(version):
    if version == "0.7.0":  # The next format changed only learner.json and run.json, which all methods share.
        return {"icarl-vit": Case("icarl")}
    if version in ("0.9.1", "0.12.0"):  # The next formats changed only the LDA statistics and learner.json.
        return {"damped_lda-vit": Case("damped_lda")}
    cases = {f"{method}-vit": Case(method) for method in METHODS}
    learn_case = Case("icarl", "vit", {"dataset_name": "data/first", "num_tasks": 1}, {"dataset_name": "data/second"})
    for index, method in enumerate(METHODS_WITH_OWN_MODULES):
        backbones = {"0.1.0": [("dinov2", "timm_vit")[index % 2]], "0.2.0": [("timm_vit", "dinov2")[index % 2]]}
        for backbone in backbones.get(version, ["dinov2", "timm_vit"]):
            cases[f"{method}-{backbone}"] = Case(method, backbone)
    if version == "0.1.0":
        return cases
    if version == "0.2.0":
        return cases | {"learn": learn_case}
    unset = {"learning_rate": None, "num_train_epochs": None}
    return cases | {
        "learn": learn_case,
        "icarl-dinov2": Case("icarl", "dinov2"),
        "memo-resnet": Case("memo", "resnet"),
        "slca-dinov2-lora": Case("slca", "dinov2", {"lora_rank": 2}),
        "long-replay": Case("replay", "vit", {"num_train_epochs": 25, "save_steps": 56}),
        "long-finetune": Case("finetune", "vit", {"num_train_epochs": 25, "save_steps": 7, "learning_rate": 2e-4}),
        "holdout": Case("icarl", "vit", {"dataset_name": "data/directories"}),
        "unset-method": Case(None, "vit", unset | {"save_steps": 13}),
        "unset-method-first-task": Case(None, "vit", {"num_train_epochs": 3, "save_steps": 3}, interrupted_task=0),
    }


def save_backbones():
    square = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    shortest_edge = {"shortest_edge": IMAGE_SIZE}
    encoder = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.15}
    encoder |= {"image_size": IMAGE_SIZE, "patch_size": 4}
    timm_config = hf.TimmWrapperConfig(
        architecture="vit_tiny_patch16_224",
        model_args=dict(img_size=IMAGE_SIZE, patch_size=4, embed_dim=8, depth=2, num_heads=2, mlp_ratio=1),  # noqa: C408
        pretrained_cfg={"input_size": [3, IMAGE_SIZE, IMAGE_SIZE], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 1},
    )
    backbones = {
        "vit": (hf.ViTConfig(**encoder, intermediate_size=8), hf.ViTImageProcessor(size=square)),
        "dinov2": (hf.Dinov2Config(**encoder, mlp_ratio=1), hf.BitImageProcessor(size=shortest_edge, crop_size=square)),
        "resnet": (
            hf.ResNetConfig(embedding_size=4, hidden_sizes=[4, 6], depths=[1, 1], layer_type="basic"),
            hf.ConvNextImageProcessor(size=shortest_edge, crop_pct=1.0),
        ),
        "timm_vit": (timm_config, None),
    }
    for name, (config, processor) in backbones.items():
        torch.manual_seed(0)
        hf.AutoModelForImageClassification.from_config(config).save_pretrained(f"models/{name}")
        if processor is not None:
            processor.save_pretrained(f"models/{name}")


def save_datasets():
    generator = np.random.default_rng(0)
    images = {}
    for name, color in COLORS.items():
        pixels = generator.normal(color, 60, (6, IMAGE_SIZE, IMAGE_SIZE, 3)).clip(0, 255).astype(np.uint8)
        images[name] = list(map(Image.fromarray, pixels))
        Path("data/directories", name).mkdir(parents=True)
        for index, image in enumerate(images[name][:5]):
            image.save(f"data/directories/{name}/{index}.png")
    all_names = list(COLORS)
    for dataset_name, names in {"all": all_names, "first": all_names[:2], "second": all_names[2:]}.items():
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=names))
        for split_name, rows in {"train": slice(4), "test": slice(4, 6)}.items():
            examples = [{"image": image, "label": name} for name in names for image in images[name][rows]]
            columns = {column: [example[column] for example in examples] for column in features}
            datasets.Dataset.from_dict(columns, features).to_parquet(f"data/{dataset_name}/{split_name}.parquet")


def run_case(case, output_directory, callbacks):
    learner = ContinualLearner(ContinualConfig(**case.build_settings(output_directory)), callbacks)
    learner.train()
    if case.learn_settings is not None:
        learner = ContinualLearner.from_pretrained(f"{output_directory}/task-0", **build_learn_settings(case))
        learner.callbacks = callbacks
        learner.learn(output_dir=output_directory, **case.learn_settings)
    return learner


def build_learn_settings(case):
    settings = case.build_settings("")
    return {name: settings[name] for name in ("use_cpu", "disable_tqdm", "save_steps")}


def run_until_interrupted(case, output_directory):
    if case.method not in METHODS_THAT_SKIP_TRAINING:
        run_case(case, output_directory, [InterruptAfterCheckpoint(case.interrupted_task)])
        return
    original_begin_task = METHODS[case.method].begin_task

    def begin_task(method, task, generator):
        if task.index == case.interrupted_task:
            raise KeyboardInterrupt
        original_begin_task(method, task, generator)

    with patch.object(METHODS[case.method], "begin_task", begin_task):
        run_case(case, output_directory, [])


@torch.no_grad()
def compute_expected_tensors(output_directory):
    tensors = {"pixel_values": PIXEL_VALUES}
    for index in (0, 1):
        model = ContinualLearner.from_pretrained(f"{output_directory}/task-{index}", use_cpu=True).model.eval()
        tensors[f"task-{index}.logits"] = model(PIXEL_VALUES).logits
    # Sorted by value, because the names and the order of the weights depend on the version of transformers.
    tensors["task-1.sorted_weights"] = torch.cat([weight.flatten() for weight in model.parameters()]).sort().values
    return tensors


def save_case(name, case):
    directory = Path("cases", name)
    output_directory = str(directory / "run")
    learner = run_case(case, output_directory, [])
    save_file(compute_expected_tensors(output_directory), directory / "expected.safetensors")
    shutil.rmtree(output_directory)
    with suppress(KeyboardInterrupt):
        run_until_interrupted(case, output_directory)
    assert not Path(output_directory, f"task-{case.interrupted_task}").exists()
    checkpoints = [path.relative_to(directory).as_posix() for path in directory.glob("run/training/*/checkpoint-*")]
    description = {
        "settings": case.build_settings(output_directory),
        "learn_settings": case.learn_settings and build_learn_settings(case) | case.learn_settings,
        "checkpoint": checkpoints[0] if checkpoints else None,
        "method": learner.args.method,
        "class_names": [record.class_names for record in learner.history],
        "counts": [asdict(r.counts) if is_dataclass(r.counts) else dict(r.counts) for r in learner.history],
    }
    (directory / "case.json").write_text(json.dumps(description, indent=2) + "\n")


def reset_metadata(member):
    mode = 0o755 if member.isdir() else 0o644
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", mode=mode, deep=False)


def main():
    archive_path = Path(sys.argv[1], f"release-{hf_cflat.__version__}.tar.xz").absolute()
    with TemporaryDirectory() as root, chdir(root):
        save_backbones()
        save_datasets()
        for name, case in list_cases(hf_cflat.__version__).items():
            save_case(name, case)
        with tarfile.open(archive_path, "x:xz", preset=9) as archive:
            for name in ("models", "data", "cases"):
                archive.add(name, filter=reset_metadata)


if __name__ == "__main__":
    main()
