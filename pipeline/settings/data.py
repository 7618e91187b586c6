"""The `data.*` settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from pipeline.settings.section import ListOf, Section

Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]
"""A heading, a label or a file name, which YAML may have read as an integer."""


class DataSettings(Section):
    split_seed: int = Field(0, ge=0, lt=2**32)
    """Seed of the generated splits. `seed` never changes them."""
    image_size: int | None = Field(None, ge=2, le=512)
    """Side of the square that images are resized to. Unset, it follows the images."""
    max_image_size: int = Field(192, ge=2, le=512)
    """Largest side while `image_size` is unset. It is lowered, not below 64, to keep the data under 2 GiB."""
    validation_share: float = Field(0.1, gt=0, lt=1)
    """Fraction of the training images held out for validation, if the data has no validation split."""
    test_share: float = Field(0.2, gt=0, lt=1)
    """Fraction of the images held out for testing, if the data has no test split."""
    validation_from: Literal["train", "test"] = "train"
    """`test` halves the test split into validation and test, as the 2020 paper's profiles do."""
    mirror: bool | None = None
    """Whether a mirrored image keeps its label. Unset, the preparation tests that."""
    skip_unreadable: bool = False
    """Continue without the images that cannot be read. They are listed either way."""
    resize: Literal["stretch", "crop"] = "stretch"
    """`stretch` keeps the whole image. `crop` keeps its centre and its aspect ratio."""
    value_range: Literal["fitted", "nominal"] = "fitted"
    """How 16-bit and float values map to 0..255: by the training images' range, or by the type's."""
    background: int | None = Field(None, ge=0, le=255)
    """Grey level behind transparent pixels. Unset, it is chosen to contrast with the training images."""
    array_alpha: bool = False
    """Read an array's second or fourth band as alpha, not as a channel."""
    group_near_duplicates: bool = True
    """Keep resized and recompressed copies of an image within one generated split."""
    file_column: Name | None = None
    """Heading of the table column with the images or their file names. Unset, it is detected."""
    label_column: Name | None = None
    """Heading of the table column with the labels. Unset, it is detected."""
    split_column: Name | None = None
    """Heading of the table column with the splits. Unset, it is detected."""
    missing_labels: ListOf[Name] | None = None
    """The labels that mean "no label" in a table; such rows are left out. Unset, the usual markers do."""
    infer_splits: bool = True
    """Also take a table's splits from its file paths, or from a column of split names with any heading."""
    merge_splits: bool = False
    """Merge different names for one split, such as `test` and `test_ood`."""
    merge_spellings: bool | None = None
    """Whether `Cat`, `cat` and `cat.` are one class. Unset, such data is refused."""
    class_level: int | None = Field(None, ge=1, le=8)
    """Which directory level names the classes, not counting wrappers and splits. Unset, it is 1 unless ambiguous."""
    exclude: ListOf[Name] | None = None
    """Names, relative paths or glob patterns of directories and files to leave out."""
