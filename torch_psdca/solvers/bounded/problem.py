"""The objective, for particles whose features come from a feature map."""

from torch_psdca.solvers.bounded.cloud import Cloud
from torch_psdca.solvers.bounded.feature_maps import FeatureMap
from torch_psdca.solvers.problem import Problem

__all__ = ["BoundedProblem", "Cloud"]

BoundedProblem = Problem[FeatureMap]
