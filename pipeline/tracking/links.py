"""Links into the MLflow UI, and the Markdown descriptions that hold them."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlencode

from pipeline.runtime.cache import get_cache_directory
from pipeline.tracking.retry import skip_if_denied
from pipeline.tracking.store import TrackingStore
from pipeline.tracking.tags import DESCRIPTION, STEP

DEFAULT_PORT = 5000
LINK_SEPARATOR = " · "
MARKDOWN_LINK = re.compile(r"\[([^\]]+)\]\((#/\S+)\)")


def _build_link(path: str, **query: str) -> str:
    return f"#/{path}?{urlencode(query | {'workflowType': 'machine_learning'}, quote_via=quote)}"


def build_runs_link(store: TrackingStore, search_filter: str) -> str:
    return _build_link(f"experiments/{store.experiment_id}/runs", searchFilter=search_filter)


def build_searches_link(store: TrackingStore) -> str:
    return build_runs_link(store, f"tags.`{STEP}` = 'search'")


def build_view_link(store: TrackingStore, view_key: str) -> str:
    """The key of a search's leaderboard is its lineage."""
    return _build_link(f"experiments/{store.experiment_id}/runs", viewStateShareKey=view_key)


def build_comparison_link(store: TrackingStore, run_ids: Sequence[str]) -> str:
    return _build_link("compare-runs", runs=json.dumps(list(run_ids)), experiments=json.dumps([store.experiment_id]))


def build_run_link(store: TrackingStore, run_id: str, artifact: str = "") -> str:
    return _build_link(f"experiments/{store.experiment_id}/runs/{run_id}" + (artifact and f"/artifacts/{artifact}"))


def build_model_link(store: TrackingStore, model_uri: str) -> str:
    return _build_link(f"experiments/{store.experiment_id}/models/{model_uri.removeprefix('models:/')}")


def _get_port_path(store: TrackingStore) -> Path:
    return get_cache_directory("ports") / hashlib.sha256(store.label.encode()).hexdigest()[:24]


def save_port(store: TrackingStore, port: int) -> None:
    """Record the port of the store's UI for later URLs, unless the cache is read-only."""
    with suppress(OSError):
        _get_port_path(store).write_text(str(port))


def _read_port(store: TrackingStore) -> int:
    with suppress(OSError, ValueError):
        return int(_get_port_path(store).read_text())
    return DEFAULT_PORT


def build_absolute_url(store: TrackingStore, link: str, port: int | None = None) -> str:
    """Return the URL of `link` on the tracking server, or else on the port that `eblock ui` last served."""
    return f"{store.uri.rstrip('/') if store.is_server else f'http://127.0.0.1:{port or _read_port(store)}'}/{link}"


def format_link_message(store: TrackingStore, title: str, link: str) -> str:
    if not store.is_server:
        port = _read_port(store)
        title += f" (after `eblock ui{'' if port == DEFAULT_PORT else f' --port {port}'}`)"
    return f"{title}: {build_absolute_url(store, link)}"


def escape_markdown(text: str) -> str:
    """Escape `text`, so that Markdown renders it literally."""
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", text)


def format_description(links: Mapping[str, str | None], *paragraphs: str) -> str:
    """`links` maps titles to links. They are the first line, as MLflow folds a long description."""
    first_line = LINK_SEPARATOR.join(f"[{title}]({link})" for title, link in links.items() if link)
    return "\n\n".join(filter(None, [first_line, *paragraphs]))


def add_link(store: TrackingStore, run_id: str, title: str, link: str) -> None:
    """Add `link` to the description of another run, or replace its link with that `title`. Other text is kept."""
    with skip_if_denied(store, "Deleted or read-only runs get no link to this one"):
        description = store.client.get_run(run_id).data.tags.get(DESCRIPTION, "")
        first_line, _, rest = description.partition("\n\n")
        links = dict(MARKDOWN_LINK.findall(first_line))
        if format_description(links) != first_line:
            links, rest = {}, description
        store.client.set_tag(run_id, DESCRIPTION, format_description(links | {title: link}, rest))
