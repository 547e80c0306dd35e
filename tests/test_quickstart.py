from scripts import quickstart
from tests import tiny


def test_default_method_avoids_the_forgetting_of_naive_fine_tuning(scaled_init_vit_path, capsys):
    results = quickstart.main(
        model_name_or_path=scaled_init_vit_path, image_size=tiny.SIZE, max_train_samples_per_class=35, disable_tqdm=True
    )
    naive, default, joint = results.values()
    # The backbone is tiny and random, and chance is 10.
    assert default["last_accuracy"] >= max(50, naive["last_accuracy"] + 25)
    assert default["forgetting"] < naive["forgetting"]
    assert 1 < default["passes_per_step"] <= 1.25 and naive["passes_per_step"] == 1
    assert [len(result["tasks"]) for result in (naive, default, joint)] == [5, 5, 1]
    rows = capsys.readouterr().out.splitlines()[-4:-1]
    for row, (name, result) in zip(rows, results.items(), strict=True):
        assert name in row and f"{result['last_accuracy']:.2f}" in row
