"""scikit-learn estimators. They need the `sklearn` extra."""

from torch_psdca.sklearn.classifier import MeanFieldClassifier
from torch_psdca.sklearn.regressor import MeanFieldRegressor

__all__ = ["MeanFieldClassifier", "MeanFieldRegressor"]

# Pickles name the classes by this public module, so that their files can move.
MeanFieldClassifier.__module__ = MeanFieldRegressor.__module__ = __name__
