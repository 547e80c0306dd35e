"""Parsing of CSV and JSON label files into tables of text cells."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hf_cflat.data.class_names import normalize_nfc
from hf_cflat.errors import InputError, wrap_errors

TABLE_SUFFIXES = (".csv", ".tsv", ".json")
_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100
# The fields that a Label Studio export adds to each item, in normalized form.
_LABEL_STUDIO_FIELDS = ("id", "annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement")


@dataclass(frozen=True)
class Table:
    """The cells of a label file, stripped of outer whitespace.

    Args:
        path: The file.
        header: The column names.
        header_number: The line number of the header.
        rows: The line or item number and the cells of each non-empty row. Every row is as long as the header.
        is_label_studio_export: Whether an empty label means that the image has not been annotated yet.
    """

    path: Path
    header: list[str]
    header_number: int
    rows: list[tuple[int, list[str]]]
    is_label_studio_export: bool = False

    def format_location(self, number: int) -> str:
        """Return the file and the line or item, for a message.

        Args:
            number: The number of a row or of the header.
        """
        return f"{self.path}, {'item' if self.path.suffix.lower() == '.json' else 'line'} {number}"

    def get_column(self, index: int) -> list[str]:
        """Return the cells of one column.

        Args:
            index: The column's index in the header.
        """
        return [cells[index] for _, cells in self.rows]

    def get_data_columns(self) -> list[int]:
        """Return the indices of the named columns, without the row index of pandas and Label Studio's own fields."""
        excluded = _LABEL_STUDIO_FIELDS if self.is_label_studio_export else ()
        return [
            index
            for index, name in enumerate(self.header)
            if name and not name.startswith("Unnamed: ") and normalize_column_name(name) not in excluded
        ]


def normalize_column_name(name: str) -> str:
    """Return a column name in lower case and without separators, so that `File Name` equals `file_name`.

    Args:
        name: A cell of a header.
    """
    return re.sub(r"[\W_]", "", normalize_nfc(name).casefold())


def read_table(path: Path, is_header: Callable[[list[str]], bool], is_image: Callable[[str], bool]) -> Table | None:
    """Return the table in a CSV, TSV or JSON file, or None if it has no recognizable header or records.

    Args:
        path: The file.
        is_header: Returns whether a line's cells include the name of an image column.
        is_image: Returns whether a cell references an image, which identifies a data row.
    """
    fix = "Save it as UTF-8 CSV or JSON."
    with (
        wrap_errors(f"Cannot read {path}", fix, OSError, csv.Error, json.JSONDecodeError),
        path.open(encoding="utf-8-sig", errors="replace") as file,
    ):
        lines = (_validate_encoding(line, path, number) for number, line in enumerate(file, 1))
        if path.suffix.lower() == ".json":
            return _parse_records(path, json.loads("".join(lines)))
        return _parse_csv(path, lines, is_header, is_image)


def _validate_encoding(line: str, path: Path, number: int) -> str:
    if "\ufffd" in line or "\0" in line:
        raise InputError(f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8.")
    return line


def _parse_csv(
    path: Path, lines: Iterator[str], is_header: Callable[[list[str]], bool], is_image: Callable[[str], bool]
) -> Table | None:
    first_lines = list(islice(lines, _MAX_PREAMBLE_LINES))
    header_index = _find_header(first_lines, is_header, is_image)
    if header_index is None:
        return None
    delimiter = _detect_delimiter(first_lines[header_index])
    reader = csv.reader(chain(first_lines[header_index:], lines), delimiter=delimiter, skipinitialspace=True)
    header = [cell.strip() for cell in next(reader)]
    rows = []
    number = header_index + reader.line_num + 1
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells[len(header) :]):
            raise InputError(
                f"{path}, line {number}: the row has {len(cells)} cells and the header {len(header)}. "
                "Give each image one label, and put a cell that holds the delimiter in double quotes."
            )
        # Concatenated files repeat their header.
        if any(cells) and cells != header:
            rows.append((number, cells[: len(header)] + [""] * (len(header) - len(cells))))
        number = header_index + reader.line_num + 1
    is_label_studio_export = {"annotationid", "annotator"} <= set(map(normalize_column_name, header))
    return Table(path, header, header_index + 1, rows, is_label_studio_export)


def _find_header(
    lines: list[str], is_header: Callable[[list[str]], bool], is_image: Callable[[str], bool]
) -> int | None:
    """Return the index of the line that names an image column, or else of the widest line above the first data row."""
    widths: list[int] = []
    for index, line in enumerate(lines):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=_detect_delimiter(line)), [])]
        if is_header(cells):
            return index
        if any(widths) and any(map(is_image, cells)):
            return max(range(index), key=lambda candidate: (widths[candidate], candidate))
        widths.append(sum(map(bool, cells)))
    return None


def _detect_delimiter(line: str) -> str:
    return max(_DELIMITERS, key=line.count)


def _parse_records(path: Path, content: object) -> Table | None:
    """Parse a list of flat records, or a Label Studio export in its JSON or JSON-MIN form."""
    if not isinstance(content, list) or not content or not all(isinstance(item, dict) for item in content):
        return None
    records = []
    with wrap_errors(f"Cannot read {path}", "Export it again.", LookupError, TypeError, AttributeError):
        for number, item in enumerate(content, 1):
            records += [(number, record) for record in _flatten_label_studio_task(item)]
    header = list(dict.fromkeys(key for _, record in records for key in record))
    rows = [(number, [_format_cell(record.get(key)) for key in header]) for number, record in records]
    return Table(path, header, 1, rows, "annotation_id" in header)


def _flatten_label_studio_task(item: dict[str, Any]) -> list[dict[str, Any]]:
    """Return one record for each annotation of a Label Studio task. Any other record is returned unchanged."""
    if not isinstance(item.get("data"), dict) or "annotations" not in item:
        return [item]
    records = []
    for annotation in item["annotations"]:
        if not annotation.get("was_cancelled"):
            results = [result for result in annotation["result"] if "choices" in result.get("value", {})]
            choices = {str(result["from_name"]): result["value"]["choices"] for result in results}
            records.append(item["data"] | choices | {"annotation_id": annotation.get("id")})
    return records or [item["data"] | {"annotation_id": None}]


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
