"""Messages and progress, all on stderr: a bar on a terminal, plain lines in a log."""

import itertools
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

LOG_INTERVAL_SECONDS = 15
WARMUP_UPDATE_COUNT = 4  # the first steps include kernel compilation, so the time estimate excludes them


def redact_credentials(text: str) -> str:
    """Hide passwords in URIs."""
    text = re.sub(r"(://[^/:@\s]*:)\S+@", r"\1***@", text)
    return re.sub(r"(?i)([?&;](?:password|pwd)=)[^&;\s]+", r"\1***", text)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file or class name cannot send terminal commands."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def print_status(text: str) -> None:
    with suppress(OSError):  # a closed terminal or a full log must not prevent a checkpoint
        print(escape_control_characters(redact_credentials(text)), file=sys.stderr, flush=True)


def format_count(count: float) -> str:
    """Format `count` with three digits and an SI suffix, as in 250k or 14.9M."""
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.9995 * size:
            return f"{count / size:.3g}{suffix}"
    return f"{count:g}"


@contextmanager
def show_progress(label: str) -> Iterator[Callable[..., None]]:
    """Yield `update_progress(done, total, note="")`."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), redirect_stdout=False)
    task = bar.add_task("", total=None)
    baseline: tuple[float, int] | None = None
    update_counter = itertools.count()
    next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS / 5

    def update_progress(done: int, total: int, note: str = "") -> None:
        nonlocal baseline, next_log_time
        now = time.monotonic()
        if next(update_counter) < WARMUP_UPDATE_COUNT or baseline is None or done <= baseline[1]:
            baseline = now, done
        else:
            seconds_left = (total - done) * (now - baseline[0]) / (done - baseline[1])
            note = ", ".join(filter(None, [note, f"{timedelta(seconds=round(seconds_left))} left"]))
        bar.update(task, completed=done, total=total, description=note)
        if bar.disable and now > next_log_time:
            print_status(": ".join(filter(None, [f"{label} {done / max(1, total):.0%}", note])))
            next_log_time = now + LOG_INTERVAL_SECONDS

    if bar.disable:
        yield update_progress
    else:
        with bar:
            yield update_progress
