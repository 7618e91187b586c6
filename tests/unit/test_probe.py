import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from pipeline.training.probe import RIDGE_PENALTIES, compute_leave_one_out_score


@pytest.mark.parametrize("feature_count", [5, 40])
def test_the_score_equals_that_of_refitting_without_each_image(feature_count):
    labels = torch.arange(18) % 3
    features = torch.randn(18, feature_count, generator=torch.Generator().manual_seed(0)).double()
    features[:, :3] += 4 * torch.eye(3)[labels]
    centered, targets = features - features.mean(0), np.eye(3)[labels]
    scaled = (centered / (features.std(0) + 1e-3 * features.std())).numpy()
    errors = [
        ((cross_val_predict(Ridge(penalty * feature_count), scaled, targets, cv=LeaveOneOut()) - targets) ** 2).sum()
        for penalty in RIDGE_PENALTIES
    ]
    expected = 1 - min(errors) / ((targets - targets.mean(0)) ** 2).sum()
    assert compute_leave_one_out_score(features, labels, balanced=False) == pytest.approx(expected) and expected > 0


def test_constant_features_score_zero():
    assert compute_leave_one_out_score(torch.ones(12, 4), torch.arange(12) % 2, balanced=True) == 0
