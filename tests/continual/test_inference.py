import pytest

from hf_cflat import ContinualLearner
from hf_cflat.methods import METHODS

TEST_IMAGES_PER_TASK = 10


@pytest.mark.parametrize(("method", "expected_count"), [("simplecil", 3), ("ranpac", 3), ("der", 9), ("ease", 9)])
def test_frozen_encoder_runs_once_on_each_test_set(make_config, color_dataset, monkeypatch, method, expected_count):
    """Without the cache, three tasks take 1 + 2 + 3 encodings with one encoder, and 1 + 4 + 9 with one per task."""
    model_class, encodings = METHODS[method].model_class, []
    compute_frozen_features = model_class.compute_frozen_features

    def record_encodings(model, pixel_values, first_index):
        features = compute_frozen_features(model, pixel_values, first_index)
        if len(pixel_values) == TEST_IMAGES_PER_TASK:
            encodings.extend(features)
        return features

    monkeypatch.setattr(model_class, "compute_frozen_features", record_encodings)
    ContinualLearner(make_config(method=method, num_train_epochs=1)).train(color_dataset)
    assert len(encodings) == expected_count
