"""The names of the tags that link and describe runs."""

STEP, STATE = "eblock.step", "eblock.state"
RESUMED_FROM, WARM_START = "eblock.resumed_from", "eblock.warm_start"
LINEAGE = "eblock.lineage"  # shared by a run and the runs that resume it
BRANCH = "eblock.branch"  # on a search that resumes an older bank, and so does not continue its source run
SEARCH = "eblock.search"  # the lineage of the search that a child, a retraining or an audit belongs to
CHILD, STATUS = "eblock.child", "eblock.status"  # of a child: its birth with a digest, and `Standing.status`
SEARCH_RUN, DATA_RUN = "eblock.search_run", "eblock.data_run"
MAIN_RUN = "eblock.main_run"  # the id of the `run` that a step is part of
DIGEST, SOURCE = "eblock.digest", "eblock.source"
MODEL_URI = "eblock.model_uri"  # of a retraining's first model, or of an export's source
REJECTED = "eblock.rejected"  # the step ended with an InputError before it did any work
PROCESS, HEARTBEAT = "eblock.process", "eblock.heartbeat"
RUN_NAME, DESCRIPTION = "mlflow.runName", "mlflow.note.content"
USER, LOGIN = "mlflow.user", "eblock.login"  # the names on the operating system and on the tracking server
