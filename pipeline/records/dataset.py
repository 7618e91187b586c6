"""The identity of the prepared data that a search, a retraining or an audit uses."""

from pydantic import BaseModel


class DatasetInfo(BaseModel):
    name: str
    digest: str
    shape: tuple[int, int, int]
    classes: tuple[str, ...]
    source: str = ""  # the value of `--data`, from which it can be prepared again
