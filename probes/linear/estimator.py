"""The probes as scikit-learn estimators, for `Pipeline`, `cross_val_score` and the like.

Rows are tokens here, so keep a sequence on one side of each split with `GroupKFold`.
"""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from probes.linear.data import Target
from probes.linear.fits import Fit, fit

_FLOATS = [np.float64, np.float32]


def _array(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _fit(estimator: Any, features: np.ndarray, target: Target, method: str) -> Fit:
    activations = torch.tensor(np.ascontiguousarray(features), device=estimator.device)[:, None]
    rows = torch.arange(len(features), device=estimator.device)
    return fit(
        activations, rows, [target], method=method, alpha=estimator.alpha, standardize=estimator.standardize
    )[0]


def _outputs(estimator: Any, features: Any) -> np.ndarray:
    check_is_fitted(estimator)
    features = validate_data(estimator, _array(features), reset=False, dtype=_FLOATS)
    return features @ estimator.coef_.T + estimator.intercept_


class ProbeClassifier(ClassifierMixin, BaseEstimator):
    """The fit of `linear_probe`: `RidgeClassifier(alpha)` or `LogisticRegression(C=1 / alpha)`, in torch."""

    def __init__(
        self, method: str = "ridge", alpha: float = 1.0, standardize: bool = False, device: str = "cpu"
    ) -> None:
        self.method, self.alpha, self.standardize, self.device = method, alpha, standardize, device

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, _array(X), _array(y), dtype=_FLOATS)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"the labels have only one class ({self.classes_[0]})")
        train = torch.tensor(codes, device=self.device)
        found = _fit(self, X, Target(train, train[:0], torch.arange(len(self.classes_))), self.method)
        weight, bias = found.weight.cpu().numpy(), found.bias.cpu().numpy()
        if len(self.classes_) == 2:
            # scikit-learn keeps one row for two classes: the second's score, or the log-odds.
            weight, bias = (x[1:] if self.method == "ridge" else x[1:] - x[:1] for x in (weight, bias))
        self.coef_, self.intercept_ = weight, bias
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        outputs = _outputs(self, X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def _class_scores(self, X: Any) -> np.ndarray:
        outputs = _outputs(self, X)
        return np.hstack([np.zeros_like(outputs), outputs]) if outputs.shape[1] == 1 else outputs

    def predict(self, X: Any) -> np.ndarray:
        best = self._class_scores(X).argmax(1)
        return self.classes_[best]

    @available_if(lambda self: self.method == "logistic")
    def predict_proba(self, X: Any) -> np.ndarray:
        return softmax(self._class_scores(X), axis=1)


class ProbeRegressor(RegressorMixin, BaseEstimator):
    """The regression of `linear_probe`: `Ridge(alpha)`, in torch."""

    coef_: np.ndarray
    intercept_: np.ndarray

    def __init__(self, alpha: float = 1.0, standardize: bool = False, device: str = "cpu") -> None:
        self.alpha, self.standardize, self.device = alpha, standardize, device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, _array(X), _array(y), dtype=_FLOATS, multi_output=True, y_numeric=True)
        train = torch.tensor(y.reshape(len(y), -1).astype(X.dtype), device=self.device)
        found = _fit(self, X, Target(train, train[:0], None), "ridge")
        weight, bias = found.weight.cpu().numpy(), found.bias.cpu().numpy()
        self.coef_, self.intercept_ = (weight[0], bias[0]) if y.ndim == 1 else (weight, bias)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return _outputs(self, X)
