"""Small contents of results.json and the diagnostics files, with metrics that are easy to check by hand."""

import json

from hf_cflat.formats.diagnostics import VECTORS


def make_task(class_names, steps=10, passes=16, anchors=2, shortcuts=3, **extra_keys):
    counts = {"steps": steps, "passes": passes, "anchors": anchors, "shortcuts": shortcuts}
    return {"class_names": class_names, **counts, **extra_keys}


def make_results(names=("ant", "bee", "cat", "dog")):
    """The first release's keys, from a run that has yet to reach its last class."""
    return {
        "format_version": 1,
        "average_accuracy": 75.0,
        "last_accuracy": 60.0,
        "forgetting": 32.5,
        "accuracies": [90.0, 75.0, 60.0],
        "accuracy_matrix": [[90.0], [70.0, 85.0], [55.0, 55.0, 75.0]],
        "passes_per_step": 1.4,
        "train_samples_per_second": 250.0,
        "tasks": [make_task(list(names[:2])), make_task([names[2]], 20, 26, 2, 8), make_task([names[3]], 10, 14, 1, 0)],
        "config": {
            "method": "icarl",
            "rule": "turbo",
            "class_order": [*names, "unreached"],
            "model_name_or_path": "/home/ada/models/vit/",
            "dataset_name": "C:\\Users\\ada\\photos",
            "output_dir": "/home/ada/run",
        },
    }


def make_results_with_classes(**options):
    rows = [[100.0, 80.0], [50.0, 90.0, 85.0], [70.0, 40.0, 55.5, 75.0]]
    return make_results(**options) | {"class_accuracies": rows}


def make_learn_results():
    """A task of an older release, a task of this one, and then one learned with the old test images gone."""
    results = make_results() | dict.fromkeys(("average_accuracy", "last_accuracy", "forgetting"))
    results["accuracies"][2] = None
    results["accuracy_matrix"][2] = [None, None, 75.0]
    results["class_accuracies"] = [None, [50.0, 90.0, 85.0], [None, 60.0, None, 75.0]]
    results["tasks"][2]["exemplar_accuracy"] = {"before": 97.5, "after": 91.0}
    return results


def make_domain_results(*names):
    results = make_results()
    added = [["ant", "bee"], [], []]
    results["tasks"] = [make_task(classes, domain=name) for classes, name in zip(added, names, strict=True)]
    return results | {"class_accuracies": [[90.0, 90.0], [70.0, 80.0], [60.0, 90.0]]}


def make_untrained_results(count=1):
    names = [f"class {index}" for index in range(count)]
    results = make_results() | {"passes_per_step": None, "train_samples_per_second": None, "forgetting": None}
    results["config"]["class_order"] = names
    return results | {
        "tasks": [make_task([name], 0, 0, 0, 0) for name in names],
        "accuracies": [60.0] * count,
        "accuracy_matrix": [[60.0] * (index + 1) for index in range(count)],
    }


def save_results(directory, results):
    directory.mkdir(parents=True)
    (directory / "results.json").write_text(json.dumps(results))
    return directory


def make_gradients(*cosines):
    drifts = [{key: {"norm": 1, "distance": 2, "cosine": cosine} for key in VECTORS} for cosine in cosines]
    return {"interval": 5, "records": [{"step": 5 * number, **drift} for number, drift in enumerate(drifts, 1)]}


def make_flatness(**changes):
    metrics = dict.fromkeys(("num_images", "num_weights", "rho", "loss", "sharpness", "trace"), 1)
    constant_slice = {"offsets": [-1, 0, 1], "losses": [[0, 0, 0], [0, 0, 0], [0, 0, None]]}
    return metrics | {"trace_standard_error": 0, "top_eigenvalue": None, "slice": constant_slice} | changes
