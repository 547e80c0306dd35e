from scripts import growth


def test_growth_script_measures_every_task(checkpoints, color_dataset_directory):
    sources = ["--model_name_or_path", checkpoints["vit"], "--dataset_name", color_dataset_directory]
    table = growth.main([*sources, "--method", "simplecil", "--num_tasks", "3", "--copies", "2"])
    task_counts, _, peaks = (list(column.cells) for column in table.columns)
    assert task_counts == ["1", "2", "3"] and all(0.1 < float(peak) < 64 for peak in peaks)
