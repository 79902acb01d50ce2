"""A small Gaussian process over schedules. It keeps nothing but its weights, so that a search stays small."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from tuner.search.geometry import Geometry

_USUAL_NOISE, _CONSTANT = 0.015, 0.55  # variances
_ADDITIVE = 0.18  # the weight of effects that one parameter has whatever the others are
_FIT_STEPS = 8
_FIT_FREEDOM = 1.1  # how far the log of a weight is expected to lie from its usual value


@dataclass(frozen=True)
class Points:
    codes: np.ndarray  # rows as in a pool
    features: np.ndarray  # columns in which the target may be linear

    def __getitem__(self, rows: slice) -> "Points":
        return Points(self.codes[rows], self.features[rows])


def _whitener(covariance: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The inverse of the lower Cholesky factor."""
    return dtrtri(dpotrf(covariance + np.diag(noise), lower=True)[0], lower=True)[0]


class Surrogate:
    """The covariance is exp(-distance), plus a part that falls linearly with the distance, plus a linear kernel.

    `noise_variances` are added to the fitted noise of each known point.
    """

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._weights = geometry.usual_weights
        self._noise = _USUAL_NOISE

    @property
    def _constant(self) -> float:
        return float(_CONSTANT + _ADDITIVE * self._weights.sum())

    def covariance(self, many: Points, few: Points) -> np.ndarray:
        closeness = self._geometry.distances(many.codes, few.codes, -self._weights)
        covariance = np.exp(closeness)
        closeness *= _ADDITIVE
        covariance += closeness
        covariance += np.dot(many.features, few.features.T)
        covariance += self._constant
        return covariance

    def coefficients(self, known: Points, targets: np.ndarray, noise_variances: np.ndarray) -> np.ndarray:
        """The mean at any points is their covariance with the known points, times these."""
        whitener = _whitener(self.covariance(known, known), self._noise + noise_variances)
        return (whitener.T @ (whitener @ targets)).astype(np.float32)

    def predict(
        self, points: Points, targets: np.ndarray, noise_variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means and standard deviations of the points that have no target.

        The points with a target come first. Those that have only a noise variance come next, and are in flight:
        each is believed to meet its mean, and narrows the deviations around it.
        """
        done, known = len(targets), len(noise_variances)
        covariance = self.covariance(points, points[:known])
        whitener = _whitener(covariance[:known], self._noise + noise_variances)
        residuals = whitener[:done, :done] @ targets
        projected = covariance[done:] @ whitener.T.astype(np.float32)
        variance = 1 + self._constant + np.einsum("ij,ij->i", points.features[done:], points.features[done:])
        variance -= np.einsum("ij,ij->i", projected, projected)
        amplitude = (residuals @ residuals + 1) / (done + 1)
        return projected[:, :done] @ residuals.astype(np.float32), np.sqrt(np.maximum(variance, 1e-6) * amplitude)

    def fit(self, known: Points, targets: np.ndarray, noise_variances: np.ndarray) -> None:
        """Move the weights and the noise towards the most probable ones, in steps that follow the gradient's sign."""
        count, used = len(targets), self._geometry.usual_weights > 0
        likeness = 1 - self._geometry.gaps(known.codes)[used]
        fixed = _CONSTANT + known.features @ known.features.T
        usual = np.log(np.append(self._geometry.usual_weights[used], _USUAL_NOISE))
        logs = np.log(np.append(self._weights[used], self._noise))
        step, last_sign = np.full(len(logs), 0.3), np.zeros(len(logs))
        for _ in range(_FIT_STEPS):
            weights, noise = np.exp(logs[:-1], dtype=np.float32), np.exp(logs[-1])
            additive = (weights @ likeness).reshape(count, count)
            joint = np.exp(additive - weights.sum())
            whitener = _whitener(joint + _ADDITIVE * additive + fixed, noise + noise_variances)
            precision = whitener.T @ whitener
            solved = precision @ targets
            # The negative log likelihood's gradient by the covariance, with the amplitude at its best.
            slope = 0.5 * (precision - np.outer(solved, solved) * (count + 1) / (targets @ solved + 1))
            by_weights = likeness @ (slope * (joint + _ADDITIVE)).astype(np.float32).ravel() - np.vdot(slope, joint)
            gradient = np.append(weights * by_weights, noise * slope.trace())
            sign = np.sign(gradient + (logs - usual) / _FIT_FREEDOM**2)
            step *= np.where(sign * last_sign < 0, 0.5, 1.1)
            logs, last_sign = np.clip(logs - sign * step, -7, 2), sign
        self._weights = np.zeros(used.shape)
        self._weights[used], self._noise = np.exp(logs[:-1]), np.exp(logs[-1])
