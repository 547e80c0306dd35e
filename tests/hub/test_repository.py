"""`HubRepo` with the real client, against tests/hub_server.py."""

import re
from dataclasses import replace

import pytest
from huggingface_hub import HfApi, ModelCard

from hf_cflat import ContinualConfig, ContinualLearner, InputError, SaveError
from hf_cflat.hub import HubRepo
from tests.hub.samples import EXEMPLARS_NAME, make_upload
from tests.hub_server import ERROR_MESSAGES, Repo

pytestmark = pytest.mark.oldest


@pytest.fixture
def repo(hub, monkeypatch):
    monkeypatch.setattr("hf_cflat.hub.repository.render_plot", lambda results: b"image")
    return HubRepo("me/birds").create()


def read_card(hub):
    return ModelCard(hub.repos["me/birds"].get_files()["README.md"].decode())


def write_card(content):
    HfApi().upload_file(path_or_fileobj=str(content).encode(), path_in_repo="README.md", repo_id="me/birds")


def test_check_creates_nothing_and_create_makes_a_private_repository(hub):
    HubRepo("birds").check([], more_to_come=True)
    assert not hub.repos
    assert HubRepo("birds").create().repo_id == "me/birds" and hub.repos["me/birds"].private


def test_public_repository_requires_private_false(hub, tmp_path):
    HubRepo("me/birds", private=False).create()
    HubRepo("me/birds", private=False).check([], more_to_come=True)
    with pytest.raises(InputError, match="me/birds is public"):
        HubRepo("birds").check([], more_to_come=True)
    with pytest.raises(InputError, match="me/birds is public"):
        HubRepo("me/birds").push(make_upload(tmp_path))
    assert len(hub.repos["me/birds"].commits) == 1


def test_foreign_model_is_not_overwritten(hub, repo, tmp_path):
    hub.repos["me/birds"].add_commit({"config.json": b"{}"})
    with pytest.raises(InputError, match="did not push"):
        repo.push(make_upload(tmp_path))


def test_diverging_history_is_rejected(hub, repo, tmp_path):
    repo.push(make_upload(tmp_path, 2))
    with pytest.raises(InputError, match="did not start from, up to task-1"):
        repo.check(make_upload(tmp_path, 1).history, more_to_come=True)
    with pytest.raises(InputError, match="did not start from"):
        repo.push(make_upload(tmp_path, 3, names="axc"))
    assert "Skipped task-0" in repo.push(make_upload(tmp_path, 1))
    assert len(hub.repos["me/birds"].commits) == 2


@pytest.mark.parametrize("route", ["upload_blob", "create_commit", "create_tag"])
def test_repeated_push_completes_a_failed_one_exactly_once(hub, repo, tmp_path, route):
    hub.failures = {route: 403}
    with pytest.raises(SaveError, match=f"task-0.*403.*{ERROR_MESSAGES[403]}"):
        repo.push(make_upload(tmp_path))
    hub.failures = {}
    assert repo.push(make_upload(tmp_path)) and repo.push(make_upload(tmp_path)) is None
    (_, commit) = hub.repos["me/birds"].commits
    assert hub.repos["me/birds"].tags == {"task-0": commit}


@pytest.mark.parametrize("status", ERROR_MESSAGES)
@pytest.mark.parametrize("operation", ["create", "check", "push", "load_task", "load_base_model"])
def test_error_names_the_status_and_the_servers_message(
    hub, repo, tmp_path, monkeypatch, color_dataset, operation, status
):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client retries a 429 with a backoff.
    config = ContinualConfig(model_name_or_path="me/birds", output_dir=str(tmp_path / "run"), use_cpu=True)
    route, call = {
        "create": ("create_repo", HubRepo("me/new").create),
        "check": ("get_info", lambda: repo.check([], more_to_come=True)),
        "push": ("create_commit", lambda: repo.push(make_upload(tmp_path))),
        "load_task": ("download_file", lambda: ContinualLearner.from_pretrained("me/birds")),
        "load_base_model": ("download_file", lambda: ContinualLearner(config).train(color_dataset)),
    }[operation]
    if route == "download_file":
        hub.repos["me/birds"].add_commit({"learner.json": b"{}", "config.json": b"{}"})
    hub.failures = {route: status}
    with pytest.raises((InputError, SaveError)) as raised:
        call()
    assert re.fullmatch(f".*{status} [A-Za-z ]+: {ERROR_MESSAGES[status]}.*", str(raised.value))


def test_stalled_check_times_out(hub, repo, monkeypatch):
    monkeypatch.setattr("hf_cflat.hub.repository.REQUEST_TIMEOUT_SECONDS", 0.2)
    hub.stalled_routes = {"get_info"}
    with pytest.raises(InputError, match="no reply within"):
        repo.check([], more_to_come=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [([None, True, None], [False, True, True]), ([True, False, None], [True, False, False])],
)
def test_exemplars_follow_the_last_explicit_choice(hub, repo, tmp_path, flags, expected):
    for task_count, (flag, is_expected) in enumerate(zip(flags, expected, strict=True), 1):
        replace(repo, include_exemplars=flag).push(make_upload(tmp_path, task_count))
        images = f"images {task_count}".encode()
        assert hub.repos["me/birds"].get_files().get(EXEMPLARS_NAME) == (images if is_expected else None)
        assert (images in hub.blobs.values()) == is_expected
        assert ("holds training images" in read_card(hub).text) == is_expected


def test_exemplars_are_added_to_a_pushed_task_and_its_tag_moves(hub, repo, tmp_path):
    repo.push(make_upload(tmp_path))
    replace(repo, include_exemplars=True).push(make_upload(tmp_path))
    assert EXEMPLARS_NAME in hub.repos["me/birds"].get_files("task-0")


def test_missing_local_exemplars_do_not_delete_the_repositorys(hub, repo, tmp_path):
    replace(repo, include_exemplars=True).push(make_upload(tmp_path))
    upload = make_upload(tmp_path, 2)
    upload.exemplar_files[EXEMPLARS_NAME].unlink()
    with pytest.raises(InputError, match="is missing"):
        repo.push(upload)
    assert hub.repos["me/birds"].get_files()[EXEMPLARS_NAME] == b"images 1"


def test_card_inherits_the_base_license_until_the_user_sets_one(hub, repo, tmp_path):
    hub.repos["org/base"] = Repo(private=False)
    metadata = b"---\nlicense: other\nlicense_name: custom\nlicense_link: LICENSE\n---\n"
    hub.repos["org/base"].add_commit({"README.md": metadata})
    repo.push(make_upload(tmp_path, base_model_id="org/base"))
    card = read_card(hub)
    assert (card.data.license, card.data.license_name, card.data.base_model) == ("other", "custom", "org/base")
    assert card.data.license_link == f"{hub.url}/org/base/resolve/main/LICENSE"

    card.data.license, card.data.license_name, card.data.license_link = "mit", None, None
    card.text += "\nThanks to the bird club.\n"
    write_card(card)
    repo.push(make_upload(tmp_path, 2, base_model_id="org/base"))
    card = read_card(hub)
    assert (card.data.license, card.data.license_name) == ("mit", None)
    assert "Thanks to the bird club." in card.text and "task-1" in card.text


def test_license_of_local_or_deleted_base_model(hub, repo, tmp_path):
    repo.push(make_upload(tmp_path, base_model_id="org/deleted"))
    assert read_card(hub).data.license is None
    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\n---\nBase\n")
    repo.push(make_upload(tmp_path, 2, base_model_directory=tmp_path))
    assert read_card(hub).data.license == "apache-2.0"


def test_card_of_an_earlier_release_is_replaced_except_for_edits(hub, repo, tmp_path):
    remote = hub.repos["me/birds"]
    old_card = "---\ntags: [hf_cflat]\n---\n\n# Old title\n\nOld results\n"
    remote.tags["task-0"] = remote.add_commit(make_upload(tmp_path).files | {"README.md": old_card.encode()})
    write_card(f"{old_card}\nMy note\n")
    repo.push(make_upload(tmp_path, 2))
    text = read_card(hub).text
    assert "Old" not in text and text.count("My note") == text.count("## Results") == 1
