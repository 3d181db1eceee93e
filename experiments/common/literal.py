"""The paper's formulas written out in NumPy, as references for accuracy and for speed."""

import numpy as np


def apply_lip(weights: np.ndarray, x: np.ndarray, y: np.ndarray, rank: int) -> np.ndarray:
    """s_j* = u_j^T X^T (Y - X W_k) v_j / (u_j^T X^T X u_j), with the shared products made once."""
    u, s, vt = np.linalg.svd(weights, full_matrices=False)
    retained, u, vt = u[:, :rank] * s[:rank] @ vt[:rank], u[:, rank:], vt[rank:]
    residual, covariance = x.T @ (y - x @ retained), x.T @ x
    return (
        retained + u * ((u.T @ residual * vt).sum(axis=1) / (u * (covariance @ u)).sum(axis=0)) @ vt
    )


def solve_ridge(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """(X^T X + penalty I)^-1 X^T Y, through the smaller of the two Gram matrices."""
    damping = penalty * np.eye(min(x.shape), dtype=x.dtype)
    if len(x) < x.shape[1]:
        return x.T @ np.linalg.solve(x @ x.T + damping, y)
    return np.linalg.solve(x.T @ x + damping, x.T @ y)


def compute_grid(v: np.ndarray, other: np.ndarray) -> np.ndarray:
    """phi(i, j), one pair at a time."""
    return np.array(
        [
            [
                np.sum((v[:, :i].T @ other[:, :j]) ** 2) / min(i, j)
                for j in range(1, other.shape[1] + 1)
            ]
            for i in range(1, v.shape[1] + 1)
        ]
    )


def measure_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The relative error in the Frobenius norm."""
    return float(
        np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
    )
