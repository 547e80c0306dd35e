"""The files of a local dataset, with each archive presented as a directory."""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

import datasets

from hf_cflat.data.archives import ARCHIVE_SUFFIX, extract_archive, list_archive
from hf_cflat.data.files import get_image_suffixes, is_ignored_name, is_image_file, log_skipped, validate_image_formats
from hf_cflat.data.images import ENCODED_IMAGE
from hf_cflat.errors import InputError


class FileTree:
    """The files below a directory. `cat.zip` appears as `cat/`, and is extracted only if one of its files is used.

    Args:
        root: The dataset's directory.
        files: The relative POSIX paths of the files on disk.

    Attributes:
        images: The sorted relative paths of the images.
        other_files: The sorted relative paths of all other files.
        archive_directories: The relative paths of the directories that stand for archives.
    """

    def __init__(self, root: Path, files: Sequence[str]) -> None:
        self.root = root
        self.archive_directories: set[str] = set()
        self._members: dict[str, tuple[str, str]] = {}
        self._extracted_directories: dict[str, Path] = {}
        # An output_dir inside the dataset would become a class, with the plots of its report as images.
        run_directories = tuple(file.removesuffix("run.json") for file in files if file.endswith("/run.json"))
        run_directories = tuple(path for path in run_directories if (root / path / "results.json").is_file())
        files = [file for file in files if not file.startswith(run_directories)]
        archives = [file for file in files if ARCHIVE_SUFFIX.search(file)]
        disk_files = set(files).difference(archives)
        extracted_archives = [archive for archive in archives if not self._mount_archive(archive, disk_files)]
        log_skipped(root, "archives that are already extracted", extracted_archives)

        image_suffixes = get_image_suffixes()
        self.images: list[str] = []
        self.other_files: list[str] = []
        for file in sorted(disk_files.union(self._members)):
            (self.images if is_image_file(root, file, image_suffixes) else self.other_files).append(file)

    def _mount_archive(self, archive: str, disk_files: set[str]) -> bool:
        """Add an archive's files to the tree. Return False, and add none, if it has been extracted beside itself."""
        directory = ARCHIVE_SUFFIX.sub("", archive)
        members = [
            posixpath.normpath(name.replace("\\", "/")).lstrip("/") for name in list_archive(self.root / archive)
        ]
        members = [member for member in members if not any(map(is_ignored_name, member.split("/")))]
        # Extracted files may since have been sorted into subdirectories, converted, or partly deleted.
        extracted_stems = {PurePosixPath(file).stem for file in disk_files if file.startswith(f"{directory}/")}
        if extracted_stems and not extracted_stems.isdisjoint(PurePosixPath(member).stem for member in members):
            return False
        parent, name = posixpath.split(directory)
        if 2 * sum(posixpath.join(parent, member) in disk_files for member in members) > len(members):
            return False
        self.archive_directories.add(directory)
        for member in members:
            self._members[f"{directory}/{member.removeprefix(f'{name}/')}"] = archive, member
        return True

    def get_absolute_path(self, file: str) -> str:
        """Return the path from which a file can be read, extracting its archive if it is in one.

        Args:
            file: A relative path in this tree.
        """
        if file not in self._members:
            return f"{self.root}/{file}"
        archive, member = self._members[file]
        if archive not in self._extracted_directories:
            self._extracted_directories[archive] = extract_archive(self.root / archive)
        return f"{self._extracted_directories[archive]}/{member}"

    def build_dataset(
        self, image_column: str, images: Sequence[str], columns: Mapping[str, tuple[Sequence[str | None], list[str]]]
    ) -> datasets.Dataset:
        """Return a dataset that references images by path.

        Args:
            image_column: The name of the image column.
            images: Relative paths in this tree.
            columns: For each `ClassLabel` column, each row's name (None if unlabeled) and the ordered names.
        """
        validate_image_formats(self.root, images)
        try:
            dataset = datasets.Dataset.from_dict({image_column: [self.get_absolute_path(image) for image in images]})
        except UnicodeEncodeError as error:
            raise InputError(f"The path {error.object!r} is not UTF-8. Rename that file or directory.") from error
        for column, (values, names) in columns.items():
            index_by_name: dict[str | None, int] = {name: index for index, name in enumerate(names)}
            indices = [index_by_name.get(value, -1) for value in values]
            dataset = dataset.add_column(column, indices, feature=datasets.ClassLabel(names=names))
        return dataset.cast_column(image_column, ENCODED_IMAGE)
