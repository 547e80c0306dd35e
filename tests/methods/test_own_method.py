"""The method in docs/reference.md."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file

from hf_cflat import ContinualLearner, InputError
from hf_cflat.cli import main
from hf_cflat.methods import METHODS

DOCS_PAGE = Path(__file__).parents[2] / "docs/reference.md"


def test_the_method_of_the_docs_trains_and_resumes_from_the_command_line(
    scaled_init_vit_path, color_dataset_directory, tmp_path
):
    (source,) = re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "my_lwf.py").write_text(source)
    run_directory = tmp_path / "run"
    command = [
        "train",
        "--method_file",
        str(tmp_path / "my_lwf.py"),
        "--method",
        "my_lwf",
        "--num_tasks",
        "2",
        "--rule",
        "gam",
    ]
    command += [
        "--model_name_or_path",
        scaled_init_vit_path,
        "--dataset_name",
        color_dataset_directory,
        "--output_dir",
        str(run_directory),
    ]
    command += ["--method_options", '{"distillation_weight": 1}', "--use_cpu"]
    with patch.dict(METHODS):
        main(command)
        (run_directory / "task-1").rename(tmp_path / "first")
        main(command)
    results = json.loads((run_directory / "results.json").read_bytes())
    assert results["passes_per_step"] == (2 * 1 + 8 * 4) / 10 and results["last_accuracy"] >= 90
    assert (run_directory / "task-1/images_seen.txt").read_text() == "72"
    first, resumed = (
        load_file(directory / "model.safetensors") for directory in (tmp_path / "first", run_directory / "task-1")
    )
    assert all(first[name].equal(resumed[name]) for name in first)
    with patch.dict(METHODS, my_lwf=METHODS["lwf"]), pytest.raises(InputError, match=r"has images_seen\.txt"):
        ContinualLearner.from_pretrained(run_directory / "task-1")
