"""Cross-entropy with label smoothing and, for unbalanced classes, logit adjustment (Menon et al., 2021)."""

from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot


def compute_loss(logits: Tensor, labels: Tensor, label_smoothing: float, class_prior: Tensor | None) -> Tensor:
    """With `class_prior`, the training frequencies, the logits that minimise this loss are those for equal classes.

    The smoothing then has to follow the prior too. Uniform smoothing adds the same mass to every class, which the
    adjustment divides by the prior, so that a rare class outscores the true one on every image.
    """
    if class_prior is None:
        return cross_entropy(logits, labels, label_smoothing=label_smoothing)
    targets = one_hot(labels, len(class_prior)) * (1 - label_smoothing) + label_smoothing * class_prior
    return cross_entropy(logits + class_prior.log(), targets)
