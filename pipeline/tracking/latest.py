"""What `latest` and an omitted run id mean: the user's newest run of a step, unless they have since done other work."""

from collections.abc import Iterable

from mlflow.entities import Run

from pipeline.errors import InputError
from pipeline.tracking.liveness import get_effective_state
from pipeline.tracking.tags import DIGEST, LINEAGE, MAIN_RUN, RESUMED_FROM, SEARCH, SEARCH_RUN, STATE, STEP


def describe_run(run: Run) -> str:
    return f'{run.info.run_id} ("{run.info.run_name}", {get_effective_state(run)})'


def select_latest_run(runs: Iterable[Run], steps: tuple[str, ...], for_resume: bool) -> Run | None:
    """Return the first run of one of `steps` in `runs`, which are the user's runs from newest to oldest.

    Raises InputError if a newer run shows that the user has moved on to other data or another search.
    """
    newer_runs = []
    for run in runs:
        if run.data.tags[STEP] in steps:
            break
        newer_runs.append(run)
    else:
        return None
    # Resuming unfinished work is ambiguous only if newer work is unfinished too.
    ignores_finished = for_resume and run.data.tags[STATE] != "finished"
    for newer in newer_runs:
        if run.data.tags[STEP] == "search" and newer.data.tags.get(SEARCH, "") == run.data.tags.get(LINEAGE):
            break  # the user has returned to this search
        if _supersedes(newer, run) and not (ignores_finished and newer.data.tags[STATE] == "finished"):
            raise InputError(
                f"Your latest {run.data.tags[STEP]} run is {describe_run(run)}, but you have since worked on"
                f" {describe_run(newer)}. {format_next_command(newer)}"
                f" To use the older run, give its id in place of the default or `latest`: {run.info.run_id}"
            )
    return run


def _supersedes(newer: Run, older: Run) -> bool:
    newer_tags, older_tags = newer.data.tags, older.data.tags
    has_other_data = newer_tags.get(DIGEST) != older_tags.get(DIGEST)
    match newer_tags[STEP]:
        case "prepare-data":
            return has_other_data and DIGEST in older_tags
        case "run":  # one that has a search is represented by its steps
            return SEARCH_RUN not in newer_tags
        case "search":
            return True
        case "retrain" | "audit" if SEARCH in newer_tags:
            return newer_tags[SEARCH] != older_tags.get(LINEAGE if older_tags[STEP] == "search" else SEARCH)
        case "retrain":  # of a chromosome, without a search
            return has_other_data and DIGEST in newer_tags
    return False


def format_next_command(run: Run) -> str:
    """Return a sentence with the command that continues the work of `run`."""
    tags, run_id = run.data.tags, run.info.run_id
    step, state = tags[STEP], get_effective_state(run)
    if state == "running":
        return "Wait for that to finish."
    if state != "finished" and MAIN_RUN in tags:
        return f"Continue that with `eblock run --resume {tags[MAIN_RUN]}`."
    if state != "finished" and LINEAGE not in tags and RESUMED_FROM not in tags:
        return f"That has no checkpoint, so repeat its `eblock {step}`."
    if state != "finished":
        return f"Continue that with `eblock {step} --resume {run_id}`."
    commands = {"prepare-data": f"run --data {run_id}", "search": f"retrain --search {run_id}"}
    if step in commands:
        return f"Continue that with `eblock {commands[step]}`."
    return f"That belongs to search {tags[SEARCH_RUN]}." if SEARCH_RUN in tags else "That has no search."
