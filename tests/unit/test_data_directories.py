"""Directory layouts and archives."""

import io
import shutil
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import pytest

from pipeline.data.readers import archive
from pipeline.errors import InputError
from tests.data_files import (
    CLASSES,
    IMAGES,
    NAMES,
    ROWS,
    SPLIT_SLICES,
    UNSPLIT,
    encode_png,
    isolated_directory,  # noqa: F401
    prepare_arrays,
    prepare_path,
    read_rows,
    write_file,
    write_images,
    write_table,
)


def write_splits(*patterns):
    for pattern, rows in zip(patterns, SPLIT_SLICES.values(), strict=True):
        write_images(f"pets/{pattern}/{{index}}.png", ROWS[rows])


def rename_classes(*names):
    return [(index, names[index % 3], "train") for index in range(30)]


def test_directories_give_the_same_digest_as_arrays(monkeypatch):
    rows = [(index, unicodedata.normalize("NFD", name), split) for index, name, split in ROWS]
    write_images("pets/inner/{name}/deeper/Ünï {index}.PNG", rows)
    for path in (".DS_Store", "__MACOSX/a/1.png", "inner/=1+1/._0.png", "inner/=1+1/Thumbs.db", "inner/LICENSE"):
        write_file(f"pets/{path}")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    prepared = prepare_path("~/pets")
    assert (prepared.name, prepared.classes, prepared.notes) == ("pets", (*CLASSES,), [])
    assert prepared.digest == prepare_arrays(x=IMAGES, y=NAMES).digest


@pytest.mark.parametrize(
    "layout",
    [
        "{Split}/{name}",
        "seg_{split}/seg_{split}/{name}",
        "archive/data/Final_{Split}/Images/{name}",
        "my test project/{split}set/{name}",
        "{Split}Images2024/{name}",
        "{name}/{split}",
        "{name}/images/{split}_images",
    ],
)
@pytest.mark.parametrize("sibling", ["scripts/plot.py", "docs/logo.png", "seg_pred/seg_pred/1.png"])
def test_split_directories_are_splits(layout, sibling):
    write_images(f"pets/{layout}/{{index}}.png")
    write_file(f"pets/{sibling}")
    assert read_rows("pets") == ROWS


@pytest.mark.parametrize("names", [("training", "validation", "evaluation"), ("trainval", "eval", "test")])
def test_evaluation_is_the_held_out_split_that_is_missing(names):
    write_splits(*(f"{name}/{{name}}" for name in names))
    assert read_rows("pets") == ROWS


def test_a_held_out_split_may_have_one_class():
    rows = [row for row in ROWS if row[2] == "train" or row[1] == "café"]
    write_images("pets/{split}/{name}/{index}.png", rows)
    assert read_rows("pets") == rows


@pytest.mark.parametrize("directory", ["test", "test/unknown", "test/test", "samples", "Meta"])
def test_unlabelled_images_beside_splits_are_left_out_with_a_note(directory):
    write_images("pets/train/{name}/{index}.png")
    write_images(f"pets/{directory}/{{index}}.png", ROWS[:4])
    prepared = prepare_path("pets")
    assert sum(prepared.counts.values()) == 30
    assert prepared.notes[0].endswith(f"left out: 4 in {directory}.")


def test_ignored_files_and_directories_are_noted():
    write_images("pets/train/{name}/{index}.png")
    write_file("pets/train/café/notes.txt")
    Path("pets/train/empty").mkdir()
    Path("pets/train/café/loop").symlink_to("..")
    assert [note.split(": ")[1] for note in prepare_path("pets").notes] == ["train/café/notes.txt.", "train/empty."]


@pytest.mark.parametrize(
    "names",
    [("train", "bus", "car"), ("test tube", "flask", "bullet_train"), ("valid", "invalid", "x"), ("photos", "a", "b")],
)
def test_classes_may_have_the_words_of_splits(names):
    write_images("pets/{name}/{index}.png", rename_classes(*names))
    assert read_rows("pets") == rename_classes(*names)


def test_a_class_inside_the_splits_may_be_called_train():
    rows = [(index, ["train", "bus"][index % 2], split) for index, _, split in ROWS]
    write_images("pets/{split}/{name}/{index}.png", rows)
    assert read_rows("pets") == rows


def test_numbered_batches_inside_classes_are_not_classes():
    write_splits("{name}/batch1", "{name}/batch2", "{name}/batch3")
    assert read_rows("pets") == UNSPLIT


@pytest.mark.parametrize("sibling", ["docs", "screenshots"])
def test_a_container_beside_unrelated_images_is_not_a_class(sibling):
    write_images("pets/images/{name}/{index}.png")
    write_file(f"pets/{sibling}/logo.png")
    assert read_rows("pets") == UNSPLIT


@pytest.mark.parametrize(
    ("patterns", "message", "settings", "expected"),
    [
        (("{name}", "{name}", "test"), r"may not be classes: test\..*data\.exclude", {"exclude": "test"}, UNSPLIT[:24]),
        (("colour/{name}", "grey/{name}", "grey/{name}"), "colour, grey .*class_level=2", {"class_level": 2}, UNSPLIT),
        (
            ("train/{name}", "more/{name}", "test/{name}"),
            "also images in: more",
            {"exclude": "mor*"},
            ROWS[:18] + ROWS[24:],
        ),
        (("a/train/{name}", "b/train/{name}", "b/test/{name}"), "their own splits: a, b", {"exclude": "b"}, ROWS[:18]),
        (
            ("train/{name}", "test_a/{name}", "test_b/{name}"),
            r"test split: test_a, test_b.*merge_splits",
            {"merge_splits": True},
            [(index, name, split.replace("val", "test")) for index, name, split in ROWS],
        ),
    ],
)
def test_an_ambiguous_layout_is_refused_until_a_setting_decides(patterns, message, settings, expected):
    write_splits(*patterns)
    with pytest.raises(InputError, match=message):
        read_rows("pets")
    assert read_rows("pets", **settings) == expected


def test_class_level_makes_test_a_class():
    write_images("pets/{name}/{index}.png", rename_classes("control", "test", "blank"))
    assert read_rows("pets", class_level=1) == rename_classes("control", "test", "blank")


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (("train", "val", "test"), "train does not have images in two or more class directories"),
        (("train", "train", "test/{name}"), "train does not have images in two or more class directories"),
        (("anna/{name}", "ben/café", "cleo/=1+1"), "classes could be anna, ben, cleo"),
        (("images", "masks", "masks"), "may not be classes: images, masks"),
        (("scans_part_1", "scans_part_2", "scans_part_3"), "may not be classes: scans_part_1"),
        (("{name}_train", "{name}_val", "{name}_test"), "class directories"),
        (("train/{index}", "bus", "car"), "also images in: bus, car.*class_level=1"),
    ],
)
def test_directories_that_are_not_classes_are_refused(patterns, message):
    write_splits(*patterns)
    with pytest.raises(InputError, match=message):
        read_rows("pets")


def test_a_second_test_set_is_not_merged():
    write_splits("train/{name}", "test_ood/{name}", "test/{name}")
    assert read_rows("pets") == ROWS[:18] + ROWS[24:]
    assert "in test_ood/" in prepare_path("pets").notes[0]


def test_a_class_without_training_images_is_refused():
    write_images("pets/{split}/{name}/{index}.png")
    write_file("pets/test/typo/1.png", encode_png(0))
    with pytest.raises(InputError, match="no readable training image of: typo"):
        prepare_path("pets")


def test_a_table_beside_class_directories_gives_the_splits():
    write_images("pets/images/{name}/{index}.png")
    for split, rows in SPLIT_SLICES.items():
        write_table(f"pets/meta/{split}.txt", "{name}/{index}.png {label}\n", "", rows=ROWS[rows])
    assert read_rows("pets") == ROWS


def test_a_table_that_disagrees_with_the_directories_is_refused():
    write_images("pets/site {split}ville/{index}.png")
    write_table("pets/labels.csv", '{index}.png,"{name}"\n')
    with pytest.raises(InputError, match=r"disagree with the column label of labels\.csv"):
        read_rows("pets")
    assert read_rows("pets", label_column="label") == UNSPLIT


def test_the_summary_names_classes_counts_and_origins():
    write_splits("Train/{name}", "Train/{name}", "Test/{name}")
    assert prepare_path("pets").summary_lines == [
        "Classes: =1+1 (10), a'b, <script> (10), café (10).",
        "Labels: from directory names, as in Train/=1+1/0.png.",
        "Splits: train and test from the directories Train, Test; validation drawn at random from train.",
    ]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_its_directory(archive_format):
    write_images("pets/{split}/{name}/{index}.png")
    prepared = prepare_path(shutil.make_archive("pets", archive_format, ".", "pets"))
    assert prepared.digest == prepare_path("pets").digest
    assert "pets/test/café/29.png" in prepared.get_file_names("test")
    assert not any(Path("cache/preparing").iterdir())


def write_archive(path, name, size=1, member_type=tarfile.REGTYPE):
    if path.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
            file.writestr(name, bytes(size))
    else:
        with tarfile.open(path, "w:gz") as file:
            member = tarfile.TarInfo(name)
            member.size, member.type, member.linkname = size, member_type, "../../../outside"
            file.addfile(member, io.BytesIO(bytes(size)))


@pytest.mark.parametrize("path", ["pets.zip", "pets.tgz"])
@pytest.mark.parametrize("name", ["../../../escaped.png", "a\\..\\..\\..\\..\\escaped.png", "{directory}/escaped.png"])
def test_a_member_outside_the_archive_is_refused(path, name):
    write_archive(path, name.format(directory=Path.cwd()))
    with pytest.raises(InputError, match="outside the archive"):
        prepare_path(path)
    assert not list(Path().rglob("*escaped*"))


@pytest.mark.parametrize(("member_type", "message"), [(tarfile.SYMTYPE, "symbolic"), (tarfile.LNKTYPE, "outside")])
def test_a_link_out_of_a_tar_is_refused(member_type, message):
    write_archive("pets.tgz", "link", 0, member_type)
    with pytest.raises(InputError, match=message):
        prepare_path("pets.tgz")


@pytest.mark.parametrize("path", ["pets.zip", "pets.tgz"])
def test_an_archive_that_expands_past_the_limit_is_refused(path, monkeypatch):
    monkeypatch.setattr(archive, "MIN_BYTES_FOR_EXPANSION_CHECK", 1 << 16)
    write_archive(path, "zeros.png", 1 << 20)
    with pytest.raises(InputError, match="100 times its own"):
        prepare_path(path)


@pytest.mark.parametrize("archive_format", ["zip", "gztar", "tar"])
def test_a_truncated_archive_is_refused(archive_format):
    write_images("pets/{name}/{index}.png")
    path = Path(shutil.make_archive("pets", archive_format, "pets"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512])
    with pytest.raises(InputError, match="truncated"):
        prepare_path(path)


def test_errors_name_the_archive_and_not_the_cache():
    write_archive("pets.zip", "only/1.png")
    with pytest.raises(InputError, match=r"pets\.zip/only does not have"):
        prepare_path("pets.zip")
