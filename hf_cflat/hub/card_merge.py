"""A three-way merge of a generated model card with the user's edits to the previous one.

The text is merged by paragraph. A comment at the end of a card lists the hashes of its generated paragraphs, which
are the base of the next merge.
"""

import re
from difflib import SequenceMatcher
from hashlib import sha256
from typing import Any, cast

from huggingface_hub import ModelCard, ModelCardData

from hf_cflat.hub.base_model import LICENSE_KEYS
from hf_cflat.hub.model_card import METRIC_NAMES

_HASHES_PREFIX = "<!-- hf_cflat updates the paragraphs with these hashes, and keeps all others:"
_HASHES_PATTERN = re.compile(re.escape(_HASHES_PREFIX) + r"([0-9a-f\s]*)-->")


def merge_cards(generated: ModelCard, current: str = "", last_pushed: str = "") -> str:
    """Return the README.md to push: `current` with its generated paragraphs and its evaluation results updated.

    Args:
        generated: The card of the new task.
        current: The repository's README.md, if it has one.
        last_pushed: README.md at the latest task's tag. It is the base if `current` lists no hashes.
    """
    current_card = _parse_card(current)
    base_hashes = _find_hashes(current) or _find_hashes(last_pushed)
    if not base_hashes:
        base_hashes = _hash_paragraphs(_split_paragraphs(_parse_card(last_pushed).text))
    paragraphs = _split_paragraphs(generated.text)
    current_paragraphs = _split_paragraphs(_HASHES_PATTERN.sub("", current_card.text))
    merged = _merge_paragraphs(base_hashes, current_paragraphs, paragraphs) if current_paragraphs else paragraphs
    comment = " ".join([_HASHES_PREFIX, *_hash_paragraphs(paragraphs), "-->"])
    metadata = _merge_metadata(cast(ModelCardData, generated.data), cast(ModelCardData, current_card.data)).to_yaml()
    return "\n\n".join([f"---\n{metadata}\n---", *merged, comment]) + "\n"


def _parse_card(content: str) -> ModelCard:
    # ModelCard logs a warning for content without a metadata block.
    content = content.replace("\r\n", "\n")
    has_metadata = content.lstrip().startswith("---")
    return ModelCard(content if has_metadata else f"---\n{{}}\n---\n{content}", ignore_metadata_errors=True)


def _merge_metadata(generated: ModelCardData, current: ModelCardData) -> ModelCardData:
    """The current values have priority, except for our evaluation results. Tags and datasets are joined."""
    generated_values, current_values = generated.to_dict(), current.to_dict()
    if current_values.get("license"):
        generated_values = {key: value for key, value in generated_values.items() if key not in LICENSE_KEYS}
    values = generated_values | current_values
    for key in ("tags", "datasets"):
        names = [*_wrap_in_list(current_values.get(key)), *_wrap_in_list(generated_values.get(key))]
        values[key] = list(dict.fromkeys(names)) or None
    values.pop("model-index", None)
    user_results = [result for result in current.eval_results or () if result.metric_name not in METRIC_NAMES.values()]
    values["eval_results"] = [*(generated.eval_results or ()), *user_results] or None
    values["model_name"] = current.model_name or generated.model_name
    return ModelCardData(**values)


def _merge_paragraphs(base_hashes: list[str], current: list[str], generated: list[str]) -> list[str]:
    if not base_hashes:
        return [*current, *generated]
    successors = _find_successors(base_hashes, generated)
    merged = []
    for operation, base_range, current_range in _diff_paragraphs(base_hashes, current):
        updated = [paragraph for index in base_range for paragraph in successors[index]]
        if operation == "equal":
            merged += updated
            continue
        merged += [current[index] for index in current_range]
        # An edited paragraph stays as it is, but must not hide new results. A deleted one stays deleted.
        if operation == "replace":
            merged += [paragraph for paragraph in updated if _hash_paragraph(paragraph) not in base_hashes]
    return merged


def _find_successors(base_hashes: list[str], generated: list[str]) -> list[list[str]]:
    """Return, for each paragraph of the base, the generated paragraphs that take its position."""
    successors: list[list[str]] = [[] for _ in base_hashes]
    for _, base_range, generated_range in _diff_paragraphs(base_hashes, generated):
        for offset, index in enumerate(generated_range):
            base_index = min(base_range.start + offset, base_range.stop - 1)
            successors[max(base_index, 0)].append(generated[index])
    return successors


def _diff_paragraphs(base_hashes: list[str], paragraphs: list[str]) -> list[tuple[str, range, range]]:
    opcodes = SequenceMatcher(None, base_hashes, _hash_paragraphs(paragraphs), autojunk=False).get_opcodes()
    return [(operation, range(*bounds[:2]), range(*bounds[2:])) for operation, *bounds in opcodes]


def _split_paragraphs(text: str) -> list[str]:
    """Split at blank lines outside fenced code blocks."""
    paragraphs: list[str] = []
    for block in text.strip("\n").split("\n\n"):
        if paragraphs and len(re.findall(r"^```", paragraphs[-1], re.MULTILINE)) % 2:
            paragraphs[-1] += f"\n\n{block}"
        elif block.strip():
            paragraphs.append(block.strip("\n"))
    return paragraphs


def _find_hashes(content: str) -> list[str]:
    match = _HASHES_PATTERN.search(content)
    return match.group(1).split() if match else []


def _hash_paragraph(paragraph: str) -> str:
    return sha256(" ".join(paragraph.split()).encode()).hexdigest()[:8]


def _hash_paragraphs(paragraphs: list[str]) -> list[str]:
    return [_hash_paragraph(paragraph) for paragraph in paragraphs]


def _wrap_in_list(value: list[Any] | str | None) -> list[Any]:
    return [value] if isinstance(value, str) else value or []
