"""A folder of class folders as a source."""

import itertools
import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from keras_lrr.data import encoded
from keras_lrr.data.errors import DataError, some
from keras_lrr.data.source import Part, Source

_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_TRAIN + _TEST)})(set)?(?![a-z])")
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".jp2", ".tga"),
    # Photographs that Pillow cannot read are reported rather than left out.
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".nef", ".arw"),
)
_REPORT = re.compile(r"results\.csv|report\.md|(curves.*|time|trials)\.png")
_SCHEDULE_PLOT = re.compile(r"schedule-[0-9a-f]{6}\.png")
_ACCEPTED = "Put each class in its own folder: CLASS/IMAGE, or train/CLASS/IMAGE with test/ alike."


def folder(root: Path, image_size: int | None) -> Source:
    train_root, candidates = _layout(root)
    classes = _classes(train_root)
    if not any(classes.values()):
        raise DataError(f"{train_root} has no class folders with images. {_ACCEPTED}")
    if empty := [name for name, files in classes.items() if not files]:
        raise DataError(
            f"{train_root} has class folders with no images, so these are missing from training: "
            f"{some(empty)}. Fill them or remove them."
        )
    train_files, train_labels = _examples(classes)
    # ImageNet's test/ has no labels, and its val/ is what results are reported on.
    test_root = next((path for path in candidates if _is_labelled(path, classes)), None)
    test_files, test_labels = _examples(_classes(test_root) if test_root else {})
    notes = () if test_root else tuple(_without_labels(path, train_root) for path in candidates)
    train, test, digest = encoded.collect(train_files, test_files, image_size)
    test_part = Part(test, test_labels) if test_root else None
    return Source(root.resolve().name, Part(train, train_labels), test_part, digest, notes=notes)


def _is_labelled(path: Path, classes: Collection[str]) -> bool:
    """A lone folder that is no class, such as Tiny ImageNet's test/images/, labels nothing."""
    names = [name for name, files in _classes(path).items() if files]
    return len(names) > 1 or any(name in classes for name in names)


def _without_labels(path: Path, train_root: Path) -> str:
    """Return the note about a test folder that is passed over, or raise if it should be sorted."""
    if path.name.lower().startswith("val") and not _folders(path):
        raise DataError(
            f"{path} has no class folders with images. Move each image to {path.name}/CLASS/; for "
            "ImageNet, LOC_val_solution.csv or the development kit gives the classes. Or give "
            f"{train_root} to test on a fifth of that."
        )
    return (
        f"{path.name}/ is not sorted into class folders, so a fifth of {train_root.name}/ is held "
        "out as the test set."
    )


def _layout(root: Path) -> tuple[Path, list[Path]]:
    """Return the folder of the training classes, and those that may hold the test classes."""
    folders = _folders(root)
    # "train" is also a vehicle: it names a split only if it holds folders rather than images.
    nested = [path for path in folders if _folders(path)]
    trains = [path for path in nested if path.name.lower() in _TRAIN]
    tests = [path for name in _TEST for path in folders if path.name.lower() == name]
    if len(folders) == 1 and nested:
        return _layout(nested[0])  # Unpacking an archive often adds one level.
    if not trains:
        # Read as classes, such folders would train a model to tell the splits apart.
        splits = [path.name for path in nested if _SPLIT_WORD.search(path.name.lower())]
        if all(path.name.lower() in _TRAIN + _TEST for path in folders):
            splits = [path.name for path in folders]
        if splits:
            raise DataError(f"{root} has {some(splits)} but no train/CLASS/. {_ACCEPTED}")
        return root, []
    others = [path for path in folders if path not in (trains[0], *tests)]
    if strays := [path.name for path in others if any(_images(path))]:
        raise DataError(
            f"{root} has images in {some(strays)} beside {trains[0].name}/: are they classes or "
            f"splits? {_ACCEPTED}"
        )
    return trains[0], tests


def _classes(root: Path) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for path in _folders(root):
        classes.setdefault(_composed(path.name), []).extend(sorted(_images(path), key=_composed))
    return classes


def _examples(classes: dict[str, list[str]]) -> tuple[list[encoded.Stored], np.ndarray]:
    files = [encoded.Stored(path) for paths in classes.values() for path in paths]
    return files, np.array([name for name, paths in classes.items() for _ in paths])


def _folders(root: Path) -> list[Path]:
    with os.scandir(root) as entries:
        names = [entry.name for entry in entries if _is_data_folder(entry)]
    return [root / name for name in sorted(names, key=_composed)]


def _images(root: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the absolute path of each image at any depth, following links but not round a loop."""
    if root.resolve() in above:
        return
    with os.scandir(root.absolute()) as entries:
        for entry in entries:
            if _is_data_folder(entry):
                yield from _images(Path(entry), (*above, root.resolve()))
            elif _is_image(entry):
                yield entry.path


def _is_image(entry: os.DirEntry[str]) -> bool:
    is_image = _visible(entry.name) and entry.name.lower().endswith(_SUFFIXES)
    return is_image and not entry.is_dir() and not _is_report(entry)


def _is_data_folder(entry: os.DirEntry[str]) -> bool:
    return _visible(entry.name) and entry.is_dir() and not _is_result(Path(entry))


def _is_report(file: Path | os.DirEntry[str]) -> bool:
    if _REPORT.fullmatch(file.name):
        return any(Path(file).parent.glob("runs/*/run.json"))
    return bool(_SCHEDULE_PLOT.fullmatch(file.name))


def _is_result(path: Path, depth: int = 4) -> bool:
    """Return whether this is something that the command wrote, or a folder of nothing else."""
    if not path.is_dir():
        return _is_report(path)
    if (path / "run.json").exists() and (path / "history.csv").exists():
        return True
    with os.scandir(path) as entries:
        inside = (Path(entry) for entry in entries if _visible(entry.name))
        if (first := next(inside, None)) is None:
            # A command that was stopped early leaves an empty folder.
            return "runs" in (path.name, path.parent.name) or (path / ".lock").exists()
        return depth > 0 and all(_is_result(p, depth - 1) for p in itertools.chain([first], inside))


def _visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "__pycache__", "@eaDir")


def _composed(name: str) -> str:
    """macOS may spell an accent as a separate character, where other systems do not."""
    return unicodedata.normalize("NFC", name)
