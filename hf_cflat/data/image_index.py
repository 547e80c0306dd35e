"""Lookup of the images that the cells of a label file reference."""

import posixpath
import re
from collections import defaultdict
from functools import cached_property, lru_cache
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from hf_cflat.data.class_names import normalize_nfc
from hf_cflat.data.file_tree import FileTree
from hf_cflat.data.split_names import TRAIN, detect_splits

_ABSOLUTE_REFERENCE = re.compile(r"/|[A-Za-z][\w+.-]*:/")
_LABEL_STUDIO_LOCAL_FILE = re.compile(r".*/data/local-files/\?d=")
# Label Studio prepends a random token to the name of an uploaded file.
_LABEL_STUDIO_UPLOAD_TOKEN = re.compile(r"^[0-9a-f]{8}-")


@lru_cache(maxsize=4096)
def detect_directory_split(directory: str) -> str | None:
    """Return the standard split that the first such component of a path denotes, or None.

    Args:
        directory: A relative POSIX path.
    """
    return next(iter(detect_splits(directory.split("/")).values()), None)


class ImageIndex:
    """Resolves paths, file names, ids and URLs to the images of a dataset. Nothing outside it is ever returned.

    Args:
        tree: The dataset's files.
    """

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree
        self._files_by_path = {normalize_nfc(file): file for file in (*tree.other_files, *tree.images)}

    @cached_property
    def _images_by_name(self) -> dict[str, list[str]]:
        """The images by case-folded file name, with and without the extension."""
        images_by_name = defaultdict(list)
        for image in self.tree.images:
            name = normalize_nfc(posixpath.basename(image)).casefold()
            images_by_name[name].append(image)
            images_by_name[posixpath.splitext(name)[0]].append(image)
        return dict(images_by_name)

    def find_images(self, reference: str, directory: str = "", split: str | None = None) -> list[str]:
        """Return the images that match a reference best: none if it is missing, and several if it is ambiguous.

        Args:
            reference: A path, a file name with or without its extension, or a URL that ends in one of these.
            directory: The label file's directory, relative to the dataset. An exact path from there comes first.
            split: The standard split of the row, if the label file gives one.
        """
        reference = normalize_nfc(reference).replace("\\", "/")
        path = posixpath.normpath(posixpath.join(directory, reference))
        if path in self._files_by_path:
            return [self._files_by_path[path]]
        # A path with extra leading directories. This spares a scan of all images that share a name such as 1.jpg.
        path = reference
        while path.count("/") > 1 and not directory:
            path = path.partition("/")[2]
            if path in self._files_by_path:
                return [self._files_by_path[path]]
        return self._find_by_name(reference, directory, split)

    def _find_by_name(self, reference: str, directory: str, split: str | None) -> list[str]:
        is_absolute = bool(_ABSOLUTE_REFERENCE.match(reference))
        *parents, name = posixpath.normpath(reference).casefold().split("/")
        if is_absolute and name not in self._images_by_name:
            url_path = unquote(_LABEL_STUDIO_LOCAL_FILE.sub("", reference).partition("?")[0])
            *parents, name = normalize_nfc(url_path).casefold().split("/")
        # A data frame may have turned an integer id into a float.
        candidates = self._images_by_name.get(name) or self._images_by_name.get(name.removesuffix(".0"), [])
        if is_absolute and not candidates:
            candidates = self._images_by_name.get(_LABEL_STUDIO_UPLOAD_TOKEN.sub("", name), [])

        ranks = {}
        for image in candidates:
            image_parents = normalize_nfc(image).casefold().split("/")[:-1]
            shared_count = sum(takewhile(bool, map(eq, reversed(parents), reversed(image_parents))))
            # A relative path must agree with the image's directories, so a/1.jpg never resolves to b/1.jpg.
            if not is_absolute and shared_count < min(len(parents), len(image_parents)):
                continue
            image_split = detect_directory_split(posixpath.dirname(image))
            # Kaggle's ids restart in each split, so a missing training image must not resolve to a test image.
            if split == TRAIN and image_split not in (None, TRAIN) and not shared_count:
                continue
            is_below_label_file = image.startswith(f"{directory}/")
            if detect_directory_split(directory) and image_split and not is_below_label_file and not shared_count:
                continue
            has_exact_case = posixpath.splitext(posixpath.basename(image))[0] in reference
            ranks[image] = (shared_count, is_below_label_file, image_split == (split or TRAIN), has_exact_case)
        best_rank = max(ranks.values(), default=None)
        return [image for image, rank in ranks.items() if rank == best_rank]
