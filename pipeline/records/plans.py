"""What a retraining or an audit trains. A plan does not refer to the state of its search, which may be extended."""

from typing import Literal

from pydantic import BaseModel

from pipeline.records.architecture import ArchitectureField
from pipeline.records.dataset import DatasetInfo
from pipeline.records.pretrained import PretrainedWeights
from pipeline.settings import Settings

Role = Literal["winner", "child", "mobilenet", "densenet", "random", "founder"]


class RetrainCandidate(BaseModel):
    """One training: a network and the index of its seed."""

    key: str  # shared by all seeds of a network, and by all random chromosomes
    role: Role
    name: str
    chromosome: str
    architecture: ArchitectureField
    seed: int = 0

    @property
    def job_name(self) -> str:
        return f"{self.key}.{self.seed}"

    def replicate_for_seeds(self, seed_count: int) -> list["RetrainCandidate"]:
        return [self.model_copy(update={"seed": seed}) for seed in range(seed_count)]


class RetrainPlan(BaseModel):
    id: str  # constant across resumes
    settings: Settings
    data: DatasetInfo
    candidates: list[RetrainCandidate]
    baseline_candidates: list[RetrainCandidate] = []  # each role's best is added to `candidates`
    search_id: str | None = None
    search_run_id: str | None = None
    pretrained: PretrainedWeights = PretrainedWeights()
    onnx: bool = False
    register_as: str | None = None
    curve_point_count: int | None = None  # as a deadline allowed

    def count_trainings(self) -> int:
        """Return the number of full trainings, with those of the baselines that are not selected yet."""
        roles = {candidate.role for candidate in self.baseline_candidates}
        return len(roles) * self.settings.retrain.seeds + sum(c.role not in roles for c in self.candidates)


class AuditSample(BaseModel):
    birth: int
    chromosome: str
    architecture: ArchitectureField
    fitness: float | None


class AuditPlan(BaseModel):
    id: str  # constant across resumes
    settings: Settings
    data: DatasetInfo
    samples: list[AuditSample]
    search_id: str
    search_run_id: str
    pretrained: PretrainedWeights = PretrainedWeights()
