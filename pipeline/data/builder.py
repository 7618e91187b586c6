"""Turns a source into the files of prepared data."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from pipeline.data import summary
from pipeline.data.contact_sheet import draw_contact_sheet
from pipeline.data.decoding import DecodedImages, ProgressCallback, SourceDecoder
from pipeline.data.duplicates import count_leaked_test_images, group_images
from pipeline.data.fitting import describe_fitted_values, describe_reduced_size
from pipeline.data.images import format_unreadable_images
from pipeline.data.mirroring import decide_mirroring
from pipeline.data.prepared import PreparedDataset
from pipeline.data.scratch import ScratchFile
from pipeline.data.source import TRAIN, Source, escape_surrogates, format_list_notes, format_truncated_list
from pipeline.data.splits import complete_splits
from pipeline.errors import InputError
from pipeline.settings.data import DataSettings
from pipeline.storage import dataset
from pipeline.storage.dataset import SPLITS, ContentRecord, ManifestRecord, PreprocessingRecord, get_image_shape


def build_dataset(
    source: Source, name: str, settings: DataSettings, staging_directory: Path, progress: ProgressCallback | None
) -> PreparedDataset:
    """Prepare `source` in a new directory inside `staging_directory`."""
    _check_classes(name, source.classes, source.labels, source.splits)
    # The name has the process id because the workers of a killed process may still be writing their file.
    decoder = SourceDecoder(source, settings, staging_directory / f"pixels-{os.getpid()}", progress)
    decoded = decoder.decode(source.splits == TRAIN)
    skipped = [escape_surrogates(f"{source.get_name(index)}: {error}") for index, error in decoded.errors.items()]
    notes = source.notes + _check_unreadable_images(skipped, decoded, settings)

    # Sorting by content makes the result independent of the source's form and order, and interleaves the classes.
    rows = np.lexsort((source.splits, source.labels, decoded.fingerprints["hash"]))
    rows = rows[decoded.is_readable[rows]]
    present_labels, labels = np.unique(source.labels[rows], return_inverse=True)
    classes = [source.classes[label] for label in present_labels]
    lost_classes = sorted(set(source.classes) - set(classes))
    notes += format_list_notes({"Classes without a readable image were left out": lost_classes})
    _check_classes(name, classes, labels, source.splits[rows])

    scratch = ScratchFile(decoder.scratch_path, get_image_shape(decoded.preprocessing))
    groups = group_images(decoded.fingerprints[rows], labels, lambda indices: scratch.read_images(rows[indices]))
    split_groups = groups.similar if settings.group_near_duplicates else groups.identical
    splits = complete_splits(source.splits[rows], labels, split_groups, settings)
    # The splits depend on the pixels, so only now can the preprocessing be fitted without the held-out images.
    preprocessing = decoder.decode(np.isin(np.arange(len(source.labels)), rows[splits == TRAIN]), decoded).preprocessing

    directory = staging_directory / "prepared"
    directory.mkdir()
    rows_by_split = {split: rows[splits == code] for code, split in enumerate(SPLITS)}
    labels_by_split = {split: labels[splits == code] for code, split in enumerate(SPLITS)}
    with ThreadPoolExecutor() as pool:
        histogram = pool.submit(
            summary.compute_histogram, scratch.scan_blocks(rows_by_split["train"]), scratch.shape[2]
        )
        checksums = [
            dataset.write_split(directory, split, labels_by_split[split], scratch.iterate_blocks(part), scratch.shape)
            for split, part in rows_by_split.items()
        ]
    names = {
        split: [escape_surrogates(source.get_name(row)) for row in part.tolist()]
        for split, part in rows_by_split.items()
    }
    dataset.write_file_names(directory, names)
    draw_contact_sheet(
        directory / dataset.CONTACT_SHEET_FILE,
        classes,
        labels_by_split["train"],
        lambda indices: scratch.read_images(rows_by_split["train"][indices]),
    )

    mean, std = summary.compute_mean_and_std(histogram.result())
    counts = {split: np.bincount(part, minlength=len(classes)).tolist() for split, part in labels_by_split.items()}
    notes += describe_reduced_size(decoded.shapes[rows], len(source.labels), settings)
    notes += describe_fitted_values(preprocessing, settings) + summary.describe_dark_images(histogram.result())
    notes += summary.describe_class_counts(classes, counts)
    notes += summary.describe_duplicates(groups, labels, splits, lambda index: source.get_name(int(rows[index])))
    if (mirror := source.mirror if settings.mirror is None else settings.mirror) is None:
        mirror, note = decide_mirroring(
            lambda indices: scratch.read_images(rows_by_split["train"][indices]), labels_by_split["train"], classes
        )
        notes += [note] if note else []
    content = ContentRecord(
        classes=tuple(classes),
        preprocessing=PreprocessingRecord(**preprocessing),
        mirror=mirror,
        mean=mean,
        std=std,
        class_counts=counts,
    )
    manifest = ManifestRecord(
        **dict(content),
        digest=dataset.compute_digest(content, checksums),
        array_format="npy",
        name=escape_surrogates(name),
        settings=settings,
        label_origin=escape_surrogates(f"from {source.label_origin}"),
        split_origin=escape_surrogates(summary.describe_splits(source.splits[rows], splits, source.split_origin)),
        leaked_test_count=count_leaked_test_images(groups.similar, splits),
        notes=[escape_surrogates(note) for note in notes],
        skipped=skipped,
    )
    dataset.write_manifest(directory, manifest)
    return PreparedDataset.open(directory)


def _check_classes(name: str, classes: list[str], labels: np.ndarray, splits: np.ndarray) -> None:
    if len(classes) < 2:
        found = f"only the class {classes[0]}" if classes else "no labelled images"
        raise InputError(f"{name} has {found}, and at least two classes are needed.")
    if not (splits == TRAIN).any():
        raise InputError(f"{name} has no readable training images. Add a train split.")
    training_counts = np.bincount(labels[splits == TRAIN], minlength=len(classes))
    if missing := [classes[label] for label in np.flatnonzero(training_counts == 0)]:
        raise InputError(
            f"{name} has no readable training image of: {format_truncated_list(missing)}. "
            "Spell each class the same way in every split, and add images or remove the class."
        )


def _check_unreadable_images(skipped: list[str], decoded: DecodedImages, settings: DataSettings) -> list[str]:
    """Raise unless the images in `skipped` may be left out, and return a note on them."""
    if not skipped:
        return []
    if not decoded.is_readable.any():
        raise InputError(f"{format_unreadable_images(skipped)}\nThat is all of them. Check their paths and format.")
    if not settings.skip_unreadable:
        raise InputError(
            f"{format_unreadable_images(skipped)}\n"
            "Repair or remove them, or set data.skip_unreadable=true to continue without them and list them all."
        )
    return [
        f"Unreadable images were skipped: {len(skipped):,}, all listed in {dataset.MANIFEST_FILE}. "
        f"{format_truncated_list(skipped, separator='; ')}."
    ]
