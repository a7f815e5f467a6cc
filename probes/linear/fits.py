"""Ridge and logistic fits with scikit-learn's objectives, streamed over the rows on their own device."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from probes.linear.data import Target, read_rows
from probes.precision import precise, widened

METHODS = ("ridge", "logistic")
_MAX_ITERATIONS = 200
_RESIDENT_BYTES = 2**28


@dataclass(frozen=True)
class Fit:
    """An affine map with one output per class or regression target."""

    weight: Float[Tensor, "output features"]
    bias: Float[Tensor, " output"]
    converged: bool = True


@dataclass(frozen=True)
class _Moments:
    """Centred sums of products, in double precision, with each feature divided by its `scale`.

    `variance` is the median over the features that vary, which a few huge ones do not move.
    """

    mean: Float[Tensor, " features"]
    scale: Float[Tensor, " features"]
    eigenvalues: Float[Tensor, " features"]
    eigenvectors: Float[Tensor, "features features"]
    cross: Float[Tensor, "features output"]
    target_mean: Float[Tensor, " output"]
    variance: float


def fit(
    activations: Float[Tensor, "sequence pos ..."],
    rows: Int[Tensor, " row"],
    targets: Sequence[Target],
    *,
    method: str,
    alpha: float | None,
    standardize: bool = False,
    name: str = "the activations",
) -> list[Fit]:
    """Fit every target on the same rows. Regression targets always get ridge."""
    if method not in METHODS:
        raise ValueError(f"method must be 'ridge' or 'logistic', not {method!r}")
    if alpha is not None and not 0 < alpha < float("inf"):
        raise ValueError(f"alpha must be positive, not {alpha}")
    moments = _moments(activations, rows, targets, standardize, name)
    if alpha is None:
        alpha = moments.variance
    elif moments.variance < min(0.01, 10 * alpha / len(rows)):
        warnings.warn(
            f"{name} are so small (variance {moments.variance:.1g}) that alpha={alpha:g} shrinks the probe "
            "towards a constant; pass standardize=True or a smaller alpha",
            stacklevel=2,
        )
    # One Gram matrix serves every target.
    vectors = moments.eigenvectors
    weight = (
        vectors @ (vectors.T @ moments.cross / (moments.eigenvalues + alpha)[:, None])
    ).T / moments.scale
    bias = moments.target_mean - weight @ moments.mean
    widths = [target.width for target in targets]
    fits, like = [], widened(activations.new_empty(0))
    for target, own_weight, own_bias in zip(targets, weight.split(widths), bias.split(widths), strict=True):
        if target.classes is None:
            found = Fit(own_weight, own_bias)
        elif method == "ridge" or target.width == 1:
            # RidgeClassifier regresses on -1 and 1, where the sums above used 0 and 1.
            found = Fit(2 * own_weight, 2 * own_bias - 1)
        else:
            found = _logistic(activations, rows, target, moments, alpha)
        fits.append(Fit(found.weight.to(like), found.bias.to(like), found.converged))
    return fits


def _moments(
    activations: Tensor, rows: Tensor, targets: Sequence[Target], standardize: bool, name: str
) -> _Moments:
    starts = [0, *itertools.accumulate(target.width for target in targets)]
    totals: list[Tensor] = []
    for place, x in read_rows(activations, rows, starts[-1]):
        y = x.new_zeros(starts[-1], len(x))
        for target, start in zip(targets, starts, strict=False):
            own = y[start : start + target.width]
            if target.classes is None:
                own.copy_((target.train[place] - target.train[0]).T)
            else:
                own.scatter_(0, target.train[None, place].long(), 1.0)
        if not totals:
            # Subtracting a rough mean first keeps a large offset from cancelling away the precision.
            shift = x.mean(0)
        x -= shift
        sums = [precise(part) for part in (x.T @ x, y @ x, x.sum(0), y.sum(1))]
        totals = [total.add_(part) for total, part in zip(totals, sums, strict=True)] if totals else sums
    gram, cross, x_sum, y_sum = totals
    if not gram.isfinite().all():
        raise ValueError(f"{name} hold NaN or infinite values")
    gram -= x_sum.outer(x_sum) / len(rows)
    cross = cross.T - x_sum.outer(y_sum) / len(rows)
    deviation, rounding = (gram.diagonal().clamp(min=0) / len(rows)).sqrt(), 10 * torch.finfo(shift.dtype).eps
    varies = deviation > rounding * precise(shift).abs()
    scale = deviation.where(varies, 1) if standardize else torch.ones_like(x_sum)
    typical = (deviation / scale)[varies & (deviation > rounding * deviation.max())]
    eigenvalues, eigenvectors = torch.linalg.eigh(gram / scale.outer(scale))
    offsets = [
        precise(target.train[0]) if target.classes is None else gram.new_zeros(target.width)
        for target in targets
    ]
    return _Moments(
        mean=precise(shift) + x_sum / len(rows),
        scale=scale,
        eigenvalues=eigenvalues.clamp(min=0),
        eigenvectors=eigenvectors,
        cross=cross / scale[:, None],
        target_mean=torch.cat(offsets) + y_sum / len(rows),
        variance=float(typical.median()) ** 2 if len(typical) else 1.0,
    )


def _logistic(activations: Tensor, rows: Tensor, target: Target, moments: _Moments, alpha: float) -> Fit:
    """L-BFGS in whitened coordinates, where it needs far fewer passes over the data."""
    from scipy.optimize import minimize

    n_rows, n_classes, width = len(rows), target.width, len(moments.mean)
    # With two classes scikit-learn penalises one logit, w; the rows -w/2 and w/2 have half its square norm.
    penalty = alpha * (2 if n_classes == 2 else 1) / n_rows
    stretch = (moments.eigenvalues / n_rows + 10 * penalty).rsqrt()
    whiten = (moments.eigenvectors * stretch).T / moments.scale

    def centred() -> Iterable[tuple[Tensor, Tensor]]:
        for place, x in read_rows(activations, rows, n_classes):
            yield x.sub_(moments.mean.to(x)), target.train[None, place].long()

    resident = list(centred()) if n_rows * width * 4 <= _RESIDENT_BYTES else None

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(flat, device=whiten.device).view(n_classes, width + 1)
        weight, bias = parameters[:, :-1] @ whiten, parameters[:, -1:]
        loss, gradient = whiten.new_zeros(()), torch.zeros_like(parameters)
        for x, codes in resident or centred():
            log_probabilities = torch.addmm(bias.to(x), weight.to(x), x.T).log_softmax(0)
            loss -= precise(log_probabilities.gather(0, codes)).sum()
            # The floor keeps out denormal numbers, which are many times slower on a CPU.
            error = log_probabilities.clamp_(min=-50).exp_()
            error.scatter_add_(0, codes, error.new_full(codes.shape, -1))
            gradient += precise(torch.cat([error @ x, error.sum(1, keepdim=True)], 1))
        gradient /= n_rows
        shrunk = parameters[:, :-1] * stretch
        gradient[:, :-1] = gradient[:, :-1] @ whiten.T + penalty * shrunk * stretch
        return float(loss / n_rows + penalty / 2 * shrunk.square().sum()), gradient.flatten().cpu().numpy()

    tolerance = 1e-9 if activations.dtype == torch.float64 else 1e-5
    options = {"maxiter": _MAX_ITERATIONS, "gtol": tolerance, "ftol": tolerance**2, "maxcor": 20}
    start = np.zeros(n_classes * (width + 1))
    outcome = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    parameters = torch.tensor(outcome.x, device=whiten.device).view(n_classes, width + 1)
    weight = parameters[:, :-1] @ whiten
    return Fit(weight, parameters[:, -1] - weight @ moments.mean, converged=outcome.nit < _MAX_ITERATIONS)
