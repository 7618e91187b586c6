"""One self-contained HTML page on one or more searches. It imports neither torch nor MLflow.

`page.write_report` renders it. These names, its inputs, need no Matplotlib.
"""

from pipeline.report.records import REPORT_FILE, ModelRecord, ReportLocation, RetrainingRecord, SearchRecord

__all__ = ["REPORT_FILE", "ModelRecord", "ReportLocation", "RetrainingRecord", "SearchRecord"]
