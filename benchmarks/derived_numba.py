"""The loops of `derived_kernels.py` under Numba, each with its outermost parallel loop on `prange`."""

from __future__ import annotations

import numba
import numpy as np
from numba import float32, prange

compiled = numba.njit(parallel=True, fastmath=True, cache=True)


@compiled
def jacobi_2d(a, b):
    for i in prange(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            b[i, j] = float32(0.2) * (a[i, j] + a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


@compiled
def heat_3d(u, v):
    n = len(u)
    for i in prange(1, n - 1):
        for j in range(1, n - 1):
            for k in range(1, n - 1):
                around = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k] + u[i, j, k - 1]
                v[i, j, k] = u[i, j, k] + float32(0.125) * (around + u[i, j, k + 1] - float32(6) * u[i, j, k])


@compiled
def atax(a, x, t, y):
    m, n = a.shape
    for i in prange(m):
        total = float32(0)
        for j in range(n):
            total += a[i, j] * x[j]
        t[i] = total
    for q in prange(n):
        total = float32(0)
        for p in range(m):
            total += a[p, q] * t[p]
        y[q] = total


@compiled
def syrk(a, c):
    n, m = a.shape
    for i in prange(n):
        for j in range(i + 1):
            total = float32(1.25) * c[i, j]
            for k in range(m):
                total += float32(1.5) * a[i, k] * a[j, k]
            c[i, j] = total


@compiled
def covariance(data, mean, cov):
    n, m = data.shape
    for d in prange(m):
        total = float32(0)
        for r in range(n):
            total += data[r, d]
        mean[d] = total / float32(n)
    for i in prange(m):
        for j in range(m):
            total = float32(0)
            for k in range(n):
                total += (data[k, i] - mean[i]) * (data[k, j] - mean[j])
            cov[i, j] = total / float32(n - 1)


@compiled
def softmax(x, y):
    m, n = x.shape
    for i in prange(m):
        top, total = float32(-np.inf), float32(0)
        for j in range(n):
            top = max(top, x[i, j])
        for j in range(n):
            total += np.exp(x[i, j] - top)
        for j in range(n):
            y[i, j] = np.exp(x[i, j] - top) / total


@compiled
def layer_norm(x, gain, bias, y):
    m, n = x.shape
    for i in prange(m):
        total, squares = float32(0), float32(0)
        for j in range(n):
            total += x[i, j]
        mean = total / float32(n)
        for j in range(n):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = float32(1) / np.sqrt(squares / float32(n) + float32(1e-5))
        for j in range(n):
            y[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]


@compiled
def n_body(pos, mass, force):
    for i in prange(len(pos)):
        fx = fy = fz = float32(0)
        for j in range(len(pos)):
            dx, dy, dz = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1], pos[j, 2] - pos[i, 2]
            r2 = dx * dx + dy * dy + dz * dz + float32(0.01)
            w = mass[j] / (r2 * np.sqrt(r2))
            fx += w * dx
            fy += w * dy
            fz += w * dz
        force[i, 0], force[i, 1], force[i, 2] = fx, fy, fz


@compiled
def csr_matvec(starts, columns, values, x, y):
    for i in prange(len(y)):
        total = float32(0)
        for j in range(starts[i], starts[i + 1]):
            total += values[j] * x[columns[j]]
        y[i] = total


@compiled
def transpose(a, b):
    for i in prange(a.shape[0]):
        for j in range(a.shape[1]):
            b[j, i] = a[i, j]


@compiled
def batched_8x8(a, b, c):
    for e in prange(len(a)):
        for i in range(8):
            for j in range(8):
                total = float32(0)
                for k in range(8):
                    total += a[e, i, k] * b[e, k, j]
                c[e, i, j] = total


@compiled
def filter_2d(image, weights, out):
    for i in prange(out.shape[0]):
        for j in range(out.shape[1]):
            total = float32(0)
            for r in range(5):
                for s in range(5):
                    total += weights[r, s] * image[i + r, j + s]
            out[i, j] = total


@numba.njit(fastmath=True, cache=True)
def histogram(level, counts):
    """Numba has no atomics on CPUs, and `prange` would race here."""
    counts[:] = 0
    for i in range(len(level)):
        counts[level[i]] += 1


@compiled
def prefix_sum(x, y):
    for i in prange(x.shape[0]):
        y[i, 0] = x[i, 0]
        for j in range(1, x.shape[1]):
            y[i, j] = y[i, j - 1] + x[i, j]
