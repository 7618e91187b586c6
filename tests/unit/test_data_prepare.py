"""Built-in data sets, splits, statistics, the stored format and the cache."""

import gzip
import hashlib
import json
import os
import pickle
import shutil
import socket
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from pipeline.data import PreparedDataset, find_prepared, import_into_cache, prepare
from pipeline.data.source import TEST, TRAIN, VALIDATION
from pipeline.data.splits import complete_splits
from pipeline.errors import InputError
from pipeline.settings.schema import DataSettings
from pipeline.storage.dataset import SPLITS, upgrade_data_settings_v1, upgrade_preprocessing_v1
from tests.data_files import (
    IMAGES,
    encode_image,
    isolated_directory,  # noqa: F401
    list_labelled_images,
    prepare_arrays,
    prepare_path,
    write_file,
    write_images,
    write_table,
)

VERSION_1_DATA = Path(__file__).parents[1] / "fixtures/version-1/data"


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def create_noise(count, shape=(6, 5, 3), seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, *shape), np.uint8)


def prepare_noise(settings=None, **arrays):
    return prepare_arrays(settings, **(arrays or {"x": create_noise(60), "y": np.arange(60) % 3}))


def test_digits_are_complete_stratified_and_not_mirrored():
    digits = prepare("digits", DataSettings())
    assert (digits.name, digits.shape, digits.mirror, digits.notes) == ("digits", (8, 8, 1), False, [])
    assert sum(digits.counts.values()) == 1797
    totals = np.sum(list(digits.class_counts.values()), axis=0)
    assert np.abs(digits.class_counts["test"] - 0.2 * totals).max() <= 0.5
    assert digits.split("train").images.max() == 255


def test_labels_stay_with_their_images_and_statistics_cover_the_training_split():
    images, labels = create_noise(60), np.arange(60) % 3
    images[..., 2] = 9
    prepared = prepare_noise(x=images, y=labels)
    assert list_labelled_images(prepared) == sorted(
        (image.tobytes(), str(label)) for image, label in zip(images, labels, strict=True)
    )
    train = prepared.split("train")
    assert (train.images.dtype, train.labels.dtype, train.images.flags.owndata) == (np.uint8, np.int64, False)
    np.testing.assert_allclose(prepared.mean, train.images.mean(axis=(0, 1, 2)))
    np.testing.assert_allclose(prepared.std, [*train.images.std(axis=(0, 1, 2))[:2], 1])


def test_the_directory_is_readable_without_this_package():
    prepared = prepare_noise()
    assert np.array_equal(np.load(prepared.directory / "test-images.npy"), prepared.split("test").images)
    assert np.array_equal(np.load(prepared.directory / "test-labels.npy"), prepared.split("test").labels)
    last_row = pq.read_table(prepared.directory / "file-names.parquet").to_pylist()[-1]
    assert last_row == {"split": "test", "index": 11, "file_name": prepared.get_file_names("test")[11]}
    counts = json.loads((prepared.directory / "class-counts.json").read_bytes())
    assert counts["2"] == {"train": 14, "validation": 2, "test": 4}
    with Image.open(prepared.directory / "contact-sheet.png") as sheet:
        colours = {colour for _, colour in sheet.getcolors(1 << 24)}
    assert {tuple(pixel) for pixel in prepared.split("train").images[0].reshape(-1, 3).tolist()} <= colours


def test_the_digest_depends_on_content_split_and_mirror_but_not_on_order():
    images, labels = create_noise(60), np.arange(60) % 3
    first = prepare_noise(x=images, y=labels).digest
    assert prepare_noise(x=images[::-1], y=labels[::-1]).digest == first
    changed = images.copy()
    changed[0, 0, 0, 0] ^= 1
    others = [
        prepare_noise(x=changed, y=labels),
        prepare_noise(x=images, y=np.roll(labels, 1)),
        prepare_noise(x=images, y=labels, classes=["a", "b", "c"]),
        *(
            prepare_noise(settings, x=images, y=labels)
            for settings in ({"split_seed": 1}, {"mirror": True}, {"image_size": 4})
        ),
    ]
    assert len({first, *(other.digest for other in others)}) == 7


@pytest.mark.parametrize(
    ("classes", "train", "test", "origin", "expected"),
    [(10, 5000, 1000, "train", (4500, 500, 1000)), (100, 100, 20, "test", (100, 10, 10))],
)
def test_cifar_shaped_splits_are_exact_in_every_class(classes, train, test, origin, expected):
    given = np.repeat([TRAIN, TEST], [classes * train, classes * test])
    labels = np.arange(len(given)) % classes
    splits = complete_splits(given, labels, np.arange(len(given)), DataSettings(validation_from=origin))
    assert [set(np.bincount(labels[splits == split])) for split in range(3)] == [{count} for count in expected]
    assert (given[splits == VALIDATION] == (TEST if origin == "test" else TRAIN)).all()


def test_generated_splits_keep_their_invariants():
    for seed in range(300):
        random = np.random.default_rng(seed)
        count = random.integers(40, 120)
        groups = np.unique(random.integers(0, count, count), return_inverse=True)[1]
        labels = np.minimum(random.geometric(0.5, count), 6)
        labels = np.unique(np.where(random.random(count) < 0.1, labels, labels[groups]), return_inverse=True)[1]
        given = np.where(random.random(count) < 0.25, random.choice([TRAIN, VALIDATION, TEST]), TRAIN)
        given[np.unique(labels, return_index=True)[1]] = TRAIN
        settings = DataSettings(split_seed=seed, test_share=random.uniform(0.05, 0.9))
        splits = complete_splits(given, labels, groups, settings)
        assert set(splits) == {TRAIN, VALIDATION, TEST}
        assert set(labels[splits == TRAIN]) == set(labels)
        assert (splits == given)[given != TRAIN].all()
        for group in set(groups[splits != given]):
            assert len(set(splits[groups == group])) == 1


def test_the_minimum_data_is_split_and_less_is_refused():
    assert prepare_noise(x=create_noise(4), y=[0, 0, 1, 1]).counts == {"train": 2, "validation": 1, "test": 1}
    with pytest.raises(InputError, match="too few to split"):
        prepare_noise(x=create_noise(3), y=[0, 0, 1])
    with pytest.raises(InputError, match="2 distinct images"):
        prepare_noise(x=create_noise(2).repeat(20, axis=0), y=np.repeat([0, 1], 20))


def test_imbalance_leaks_and_conflicting_labels_are_noted():
    images = create_noise(50)
    images[1] = images[45]
    prepared = prepare_noise(x_train=images, y_train=np.arange(50) >= 40, x_test=images[[0, 49]], y_test=[0, 1])
    notes = "\n".join(prepared.notes)
    assert prepared.unbalanced and "unbalanced: 0 has 36 training images and 1 has 9" in notes
    assert "another split, which inflates scores: 2" in notes
    assert "more than one label: 1, such as x_train[1] and x_train[45]" in notes
    assert not prepare_noise().unbalanced


@pytest.mark.parametrize("file", ["manifest.json", "train-images.npy", "test-labels.npy"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_a_truncated_file_is_reported_and_prepared_again(file, kept_fraction):
    prepared = prepare_noise()
    content = (prepared.directory / file).read_bytes()
    (prepared.directory / file).write_bytes(content[: int(kept_fraction * len(content))])
    with pytest.raises(InputError, match=f"{file} is missing, truncated or corrupt"):
        PreparedDataset.open(prepared.directory)
    assert find_prepared(prepared.digest) is None
    assert (prepare_noise().directory / file).read_bytes() == content


def test_every_corrupt_byte_is_detected_or_harmless():
    prepared = prepare_noise()
    path, before = prepared.directory / "validation-images.npy", list_labelled_images(prepared)
    content, refused = path.read_bytes(), 0
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 0x41]) + content[offset + 1 :])
        try:
            PreparedDataset.open(prepared.directory).verify()
        except InputError:
            refused += 1
        else:
            assert list_labelled_images(prepared) == before  # The byte was padding.
    assert refused >= prepared.counts["validation"] * np.prod(prepared.shape) // 3


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "Upgrade"), ({"mean": [1, 2, 3]}, "corrupt"), ({"flip": True}, "flip: Extra")],
)
def test_a_newer_or_edited_manifest_is_refused(change, message):
    path = prepare_noise().directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | change))
    with pytest.raises(InputError, match=message):
        PreparedDataset.open(path.parent).verify()


def test_a_copy_is_used_as_a_source_or_imported(tmp_path):
    prepared, copy = prepare_noise(), tmp_path / "download"
    shutil.move(prepared.directory, copy)
    assert find_prepared(prepared.digest) is None
    assert prepare(str(copy), DataSettings()) == prepared
    with pytest.raises(InputError, match=r"already prepared, with data\.image_size=None"):
        prepare(str(copy), DataSettings(image_size=4))
    shutil.rmtree(prepared.directory)
    assert import_into_cache(copy) == prepared == find_prepared(prepared.digest)
    assert not copy.exists()


def test_a_misspelt_name_or_path_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match=r"Did you mean cifar10\?"):
        prepare("CIFAR-10", DataSettings())
    (tmp_path / "flowers").mkdir()
    with pytest.raises(InputError, match=r"Did you mean .*/flowers\?"):
        prepare(str(tmp_path / "flower"), DataSettings())


@pytest.fixture
def datasets(monkeypatch):
    """torchvision's sets, with every URL pointing to a closed port on loopback."""
    from torchvision import datasets

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        monkeypatch.setenv("no_proxy", "*")
        for dataset_class in (datasets.CIFAR10, datasets.CIFAR100):
            monkeypatch.setattr(dataset_class, "url", url + dataset_class.filename)
        for dataset_class in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(dataset_class, "mirrors", [url])
        local = {split: [url + file, file, md5] for split, (_, file, md5) in datasets.SVHN.split_list.items()}
        monkeypatch.setattr(datasets.SVHN, "split_list", local)
        yield datasets


def compute_md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "directory", "file"),
    [
        ("cifar10", "", "cifar-10-python.tar.gz"),
        ("cifar100", "", "cifar-100-python.tar.gz"),
        ("mnist", "MNIST/raw", "t10k-labels-idx1-ubyte.gz"),
        ("fashion-mnist", "FashionMNIST/raw", "train-images-idx3-ubyte.gz"),
        ("svhn", "", "test_32x32.mat"),
    ],
)
def test_a_failed_download_lists_the_files_and_their_directory(datasets, cache, capsys, name, directory, file):
    with pytest.raises(InputError) as refusal:
        prepare(name, DataSettings())
    assert f"put them in {cache / directory}," in str(refusal.value) and file in str(refusal.value)
    assert capsys.readouterr().out == ""


def test_cifar_is_unpickled_only_with_the_right_md5_and_then_cached(datasets, cache, monkeypatch):
    directory, images, labels = cache / "cifar-100-python", create_noise(20, (32, 32, 3)), [0, 1] * 10
    directory.mkdir()
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(20, -1), "fine_labels": labels}
    (directory / "train").write_bytes(pickle.dumps(batch))
    (directory / "test").write_bytes(pickle.dumps({**batch, "data": 255 - batch["data"]}))
    (directory / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bee"]}))
    with pytest.raises(InputError, match="could not be downloaded or read"):
        prepare("cifar100", DataSettings())

    for split in ("train", "test"):
        monkeypatch.setattr(datasets.CIFAR100, f"{split}_list", [[split, compute_md5(directory / split)]])
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", compute_md5(directory / "meta"))
    prepared = prepare("cifar100", DataSettings())
    expected = sorted(zip(map(bytes, images), ["apple", "bee"] * 10, strict=True))
    assert prepared.mirror and list_labelled_images(prepared, "train", "validation") == expected
    shutil.rmtree(directory)
    assert prepare("cifar100", DataSettings()) == prepared


@pytest.mark.parametrize(
    ("name", "dataset_class", "last"), [("mnist", "MNIST", "9"), ("fashion-mnist", "FashionMNIST", "Ankle boot")]
)
def test_manually_downloaded_mnist_files_are_used(datasets, cache, monkeypatch, name, dataset_class, last):
    directory, images, labels = (
        cache / dataset_class / "raw",
        create_noise(40, (28, 28)),
        np.arange(40, dtype=np.uint8) % 10,
    )
    directory.mkdir(parents=True)
    for split, part in (("train", slice(30)), ("t10k", slice(30, 40))):
        for stem, array in (("images-idx3", images[part]), ("labels-idx1", labels[part])):
            header = struct.pack(f">{array.ndim + 1}i", 0x800 + array.ndim, *array.shape)
            (directory / f"{split}-{stem}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    monkeypatch.setattr(
        getattr(datasets, dataset_class), "resources", [(path.name, compute_md5(path)) for path in directory.iterdir()]
    )
    prepared = prepare(name, DataSettings())
    assert (prepared.shape, prepared.mirror) == ((28, 28, 1), name == "fashion-mnist")
    assert (images[39].tobytes(), last) in list_labelled_images(prepared, "test")


def test_svhn_label_ten_is_class_zero(datasets, cache):
    from scipy.io import savemat

    images, labels = create_noise(40, (32, 32, 3)), np.arange(40) % 10 + 1
    for split, part in (("train", slice(30)), ("test", slice(30, 40))):
        path = cache / f"{split}_32x32.mat"
        savemat(path, {"X": images[part].transpose(1, 2, 3, 0), "y": labels[part, None]})
        datasets.SVHN.split_list[split][2] = compute_md5(path)
    prepared = prepare("svhn", DataSettings())
    assert not prepared.mirror and (images[39].tobytes(), "0") in list_labelled_images(prepared, "test")


def test_file_names_follow_the_stored_order():
    write_images("pets/{name}/{index}.png")
    prepared = prepare_path("pets")
    for split in SPLITS:
        indices = [int(Path(name).stem) for name in prepared.get_file_names(split)]
        assert np.array_equal(prepared.split(split).images, IMAGES[indices])


def test_sources_with_one_digest_keep_their_own_file_names():
    write_images("first/{name}/a{index}.png")
    write_images("second/{name}/b{index}.png")
    first, second = prepare_path("first"), prepare_path("second")
    assert first.directory == second.directory
    assert first.get_file_names("test") == [name.replace("/b", "/a") for name in second.get_file_names("test")]
    assert PreparedDataset.open(prepare_path("first").directory).get_file_names("test") == first.get_file_names("test")


def test_unchanged_files_are_not_decoded_again():
    write_images("pets/{name}/{index}.png")
    updates = []
    first = prepare("pets", DataSettings(), lambda *update: updates.append(update))
    assert updates == sorted(updates) and updates[-1] == (30, 30)
    assert prepare("pets", DataSettings(), lambda *_: pytest.fail("decoded again")) == first


def edit_preserving_size_and_time(path):
    status = path.stat()
    path.write_bytes(encode_image(255 - IMAGES[0], "BMP"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        edit_preserving_size_and_time,
        Path.unlink,
        lambda path: path.rename("pets/1/0.bmp"),
        lambda path: write_file("pets/new/0.png", encode_image(255 - IMAGES[0])),
        lambda path: write_table("pets/splits.csv", "{label}/{index}.bmp,{split}\n", "file,split\n"),
    ],
    ids=["edited", "deleted", "relabelled", "new-class", "new-table"],
)
def test_any_change_of_the_source_is_noticed(change):
    for index, pixels in enumerate(IMAGES):
        write_file(f"pets/{index % 3}/{index}.bmp", encode_image(pixels, "BMP"))
    digest = prepare_path("pets").digest
    change(Path("pets/0/0.bmp"))
    assert prepare_path("pets").digest != digest


def test_version_1_data_opens_and_verifies_with_its_digest():
    prepared = prepare_path(VERSION_1_DATA)
    prepared.verify()
    assert prepared == find_prepared("941be7553a18389037e12a69f6771d30")
    table = pa.ipc.open_file(VERSION_1_DATA / "train.arrow").read_all()
    assert prepared.split("train").images.tobytes() == b"".join(table["image"].to_pylist())
    assert prepared.split("train").labels.tolist() == table["label"].to_pylist()
    assert (prepared.get_file_names("test"), prepared.leaked_test_count) == (None, 0)
    assert prepared.summary_lines == ["Classes: 0 (20), 1 (20), 2 (20)."]


def test_version_1_settings_prepare_the_source_to_the_version_1_digest():
    stored = prepare_path(VERSION_1_DATA)
    images, labels = map(np.concatenate, zip(*map(stored.split, SPLITS), strict=True))
    rebuilt = prepare_arrays(stored.settings.model_dump(), x=images, y=labels)
    assert rebuilt.digest == stored.digest
    assert find_prepared(stored.digest).get_file_names("test") == rebuilt.get_file_names("test")


def test_the_migrations_add_every_new_key():
    manifest = json.loads((VERSION_1_DATA / "manifest.json").read_bytes())
    assert upgrade_data_settings_v1(manifest["settings"]).keys() == DataSettings.model_fields.keys()
    assert upgrade_preprocessing_v1(manifest["preprocessing"]).keys() == prepare_noise().preprocessing.keys()


def test_leaks_in_version_1_data_are_counted_from_its_pixels():
    stored = PreparedDataset.open(shutil.copytree(VERSION_1_DATA, "data"))
    leaked, replaced = stored.split("train").images[0].tobytes(), stored.split("test").images[0].tobytes()
    write_file("data/test.arrow", Path("data/test.arrow").read_bytes().replace(replaced, leaked))
    assert PreparedDataset.open("data").leaked_test_count == 1
