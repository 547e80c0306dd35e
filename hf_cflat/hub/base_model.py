"""The license that a model card inherits from its base model."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_url, metadata_load
from huggingface_hub.errors import RepositoryNotFoundError
from yaml import YAMLError

LICENSE_KEYS = ("license", "license_name", "license_link")


def read_base_license(model_id: str | None, directory: Path | None, token: str | None) -> dict[str, Any]:
    """Return the `LICENSE_KEYS` in the base model's card, or an empty dict if it has none or no longer exists.

    Args:
        model_id: The base model's Hub id, if it has one.
        directory: The base model's directory, if it is local.
        token: The access token, for a private base model.
    """
    try:
        if model_id:
            card_data = HfApi(token=token).model_info(model_id).card_data
            metadata = card_data.to_dict() if card_data else {}
        else:
            metadata = (directory and metadata_load(directory / "README.md")) or {}
    except (RepositoryNotFoundError, FileNotFoundError, UnicodeDecodeError, YAMLError):
        return {}
    license_metadata = {key: metadata[key] for key in LICENSE_KEYS if metadata.get(key)}
    link = str(license_metadata.get("license_link", ""))
    if link and "://" not in link:
        # A relative link names a file of the base model, which this repository lacks.
        del license_metadata["license_link"]
        if model_id:
            license_metadata["license_link"] = hf_hub_url(model_id, link.removeprefix("./"))
    return license_metadata
