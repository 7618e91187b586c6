"""The search, without MLflow. `create_search` starts one, and `Search(checkpoint, executor)` resumes one."""

from pipeline.search.factory import create_search
from pipeline.search.loop import Search

__all__ = ["Search", "create_search"]
