from html.parser import HTMLParser

import pytest
from huggingface_hub import EvalResult, ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hf_cflat.hub.card_merge import merge_cards
from hf_cflat.hub.model_card import build_card, escape_markdown
from tests.hub.samples import make_upload


class RenderedMarkdown(HTMLParser):
    def __init__(self, markdown):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def make_card(directory, *args, **kwargs):
    return build_card(make_upload(directory, *args, **kwargs), "me/birds", False, {})


def get_metrics(card):
    return {result.metric_type: result.metric_value for result in card.data.eval_results}


@pytest.fixture(scope="module")
def cards(tmp_path_factory):
    """The generated cards of three consecutive tasks."""
    return [make_card(tmp_path_factory.mktemp("card"), task_count) for task_count in (1, 2, 3)]


@given(st.text("ab1 <>|&;*_`[]()!#~$\\.:/-", min_size=1).filter(str.strip))
def test_escaped_name_renders_literally_in_a_table(name):
    rendered = RenderedMarkdown(f"| h |\n| - |\n| {escape_markdown(name)} |")
    assert " ".join(name.split()) in rendered.texts and rendered.tags == {"table", "thead", "tbody", "tr", "th", "td"}


def test_card_has_the_results_and_escapes_class_names(tmp_path):
    names = ["<script>", "a|b", "{{x}}", "[c](d)"]
    card = make_card(tmp_path, 4, names)
    assert get_metrics(card) == {"accuracy": 60, "balanced_accuracy": 50, "new_task_accuracy": 60}
    rendered = RenderedMarkdown(card.text)
    assert {*names, "Balanced", "90.00", "50.00", "seed"} <= set(rendered.texts)
    assert not rendered.tags & {"script", "a"}


@pytest.mark.parametrize("trigger_rate", [None, 0.0, 0.5])
def test_card_names_the_rule_only_if_it_triggered(tmp_path, trigger_rate):
    assert ("and the rule turbo." in make_card(tmp_path, trigger_rate=trigger_rate).text) == bool(trigger_rate)


def test_unedited_card_is_replaced_completely(cards):
    assert merge_cards(cards[1], merge_cards(cards[0])) == merge_cards(cards[1])


@given(st.data())
def test_inserted_paragraphs_survive_two_pushes_exactly_once(cards, data):
    _, metadata, text = merge_cards(cards[0]).split("---\n", 2)
    blocks = text.replace("\n\npipeline", "\0").strip().split("\n\n")
    positions = data.draw(st.sets(st.integers(0, len(blocks)), min_size=1, max_size=4))
    for position in sorted(positions, reverse=True):
        blocks.insert(position, f"Note {position}.")
    content = f"---\n{metadata}---\n\n" + "\n\n".join(blocks).replace("\0", "\n\npipeline")
    content = content.replace("\n", data.draw(st.sampled_from(["\n", "\r\n"])))
    for card in cards[1:]:
        content = merge_cards(card, content)
    for position in positions:
        assert content.count(f"Note {position}.\n\n") == 1
        content = content.replace(f"Note {position}.\n\n", "")
    assert content == merge_cards(cards[2])


def test_edited_and_deleted_paragraphs_stay_so_while_results_update(cards):
    content = merge_cards(cards[0]).replace("# me/birds", "# Garden birds").replace("Last 90.00", "Last 90.00 (good)")
    content = content[: content.index("## Settings")] + content[content.index("<!--") :]
    for card in cards[1:]:
        content = merge_cards(card, content)
    assert "# Garden birds" in content and "# me/birds" not in content and "Setting" not in content
    assert "(good)" in content and "\nLast 70.00" in content and "\nLast 80.00" not in content


def test_user_metadata_is_kept_and_our_results_are_replaced(cards):
    edited = ModelCard(merge_cards(cards[0]))
    edited.data.tags.append("birds")
    edited.data.datasets, edited.data["extra_gated_prompt"] = "me/garden", "Ask first"
    edited.data.eval_results.append(EvalResult("image-classification", "me/test", "Test", "f1", 0.5))
    merged = ModelCard(merge_cards(cards[1], str(edited)))
    assert merged.data.tags == ["hf_cflat", "continual-learning", "birds"]
    assert (merged.data.datasets, merged.data["extra_gated_prompt"]) == (["me/garden"], "Ask first")
    assert get_metrics(merged) == get_metrics(cards[1]) | {"f1": 0.5} and len(merged.data.eval_results) == 4


@pytest.mark.parametrize("metadata", ["", "---\nlicense: mit\n---\n"])
def test_card_written_before_the_first_push_is_kept(cards, metadata):
    content = f"{metadata}# Mine\n\n```\na\n\n\nb\n```\n"
    for card in cards:
        content = merge_cards(card, content)
    merged = ModelCard(content)
    assert merged.text.strip().startswith("# Mine\n\n```\na\n\n\nb\n```\n\n" + cards[2].text.strip())
    assert merged.data.license == ("mit" if metadata else None)
