"""The 30 algorithms of PolyBench, as textbooks write them, beside gcc and Polly on the same loops."""

# ruff: noqa: B007, F821
import numpy as np
from loop_nests_peers import main
from loop_nests_source import collection

TABLE, plain = collection()


def dominant(a, **_):
    """Symmetric and positive definite, so that no pivot is small."""
    a += a.T.copy() + 2 * len(a) * np.eye(len(a))


def small(**arrays):
    for array in arrays.values():
        array *= 1e-3


def correlations(r, **_):
    r[:] = 0.5 ** np.arange(1, len(r) + 1) + 1e-6 * r


def bases(sequence, table):
    sequence %= 4
    table[:] = 0


# Statistics


@plain(m=600, n=700)
def correlation(data: "n,m", result: "m,m", tmp_mean: "m", tmp_spread: "m"):
    for j in range(m):
        tmp_mean[j] = 0.0
        for i in range(n):
            tmp_mean[j] += data[i, j]
        tmp_mean[j] /= n
    for j in range(m):
        tmp_spread[j] = 0.0
        for i in range(n):
            tmp_spread[j] += (data[i, j] - tmp_mean[j]) * (data[i, j] - tmp_mean[j])
        tmp_spread[j] = sqrt(tmp_spread[j] / n)
        tmp_spread[j] = 1.0 if tmp_spread[j] <= 0.1 else tmp_spread[j]
    for i in range(n):
        for j in range(m):
            data[i, j] = (data[i, j] - tmp_mean[j]) / (sqrt(1.0 * n) * tmp_spread[j])
    for i in range(m):
        result[i, i] = 1.0
        for j in range(i + 1, m):
            result[i, j] = 0.0
            for k in range(n):
                result[i, j] += data[k, i] * data[k, j]
            result[j, i] = result[i, j]


@plain(m=600, n=700)
def covariance(data: "n,m", result: "m,m", tmp_mean: "m"):
    for j in range(m):
        tmp_mean[j] = 0.0
        for i in range(n):
            tmp_mean[j] += data[i, j]
        tmp_mean[j] /= n
    for i in range(n):
        for j in range(m):
            data[i, j] -= tmp_mean[j]
    for i in range(m):
        for j in range(i, m):
            result[i, j] = 0.0
            for k in range(n):
                result[i, j] += data[k, i] * data[k, j]
            result[i, j] /= n - 1.0
            result[j, i] = result[i, j]


# BLAS


@plain(m=700, n=770, l=840)
def gemm(c: "m,n", a: "m,l", b: "l,n"):
    for i in range(m):
        for j in range(n):
            c[i, j] *= 1.2
        for k in range(l):
            for j in range(n):
                c[i, j] += 1.5 * a[i, k] * b[k, j]


@plain(prepare=small, n=2000)
def gemver(a: "n,n", u1: "n", v1: "n", u2: "n", v2: "n", w: "n", x: "n", y: "n", z: "n"):
    for i in range(n):
        for j in range(n):
            a[i, j] += u1[i] * v1[j] + u2[i] * v2[j]
    for i in range(n):
        for j in range(n):
            x[i] += 1.2 * a[j, i] * y[j]
    for i in range(n):
        x[i] += z[i]
    for i in range(n):
        for j in range(n):
            w[i] += 1.5 * a[i, j] * x[j]


@plain(n=1300)
def gesummv(a: "n,n", b: "n,n", x: "n", y: "n", tmp: "n"):
    for i in range(n):
        tmp[i] = 0.0
        y[i] = 0.0
        for j in range(n):
            tmp[i] += a[i, j] * x[j]
            y[i] += b[i, j] * x[j]
        y[i] = 1.5 * tmp[i] + 1.2 * y[i]


@plain(m=500, n=600)
def symm(c: "m,n", a: "m,m", b: "m,n"):
    for i in range(m):
        for j in range(n):
            below = 0.0
            for k in range(i):
                c[k, j] += 1.5 * b[i, j] * a[i, k]
                below += b[k, j] * a[i, k]
            c[i, j] = 1.2 * c[i, j] + 1.5 * b[i, j] * a[i, i] + 1.5 * below


@plain(m=500, n=600)
def syr2k(c: "n,n", a: "n,m", b: "n,m"):
    for i in range(n):
        for j in range(i + 1):
            c[i, j] *= 1.2
        for k in range(m):
            for j in range(i + 1):
                c[i, j] += 1.5 * a[j, k] * b[i, k] + 1.5 * b[j, k] * a[i, k]


@plain(m=600, n=700)
def syrk(c: "n,n", a: "n,m"):
    for i in range(n):
        for j in range(i + 1):
            c[i, j] *= 1.2
        for k in range(m):
            for j in range(i + 1):
                c[i, j] += 1.5 * a[i, k] * a[j, k]


@plain(prepare=small, m=600, n=700)
def trmm(a: "m,m", b: "m,n"):
    for i in range(m):
        for j in range(n):
            for k in range(i + 1, m):
                b[i, j] += a[k, i] * b[k, j]
            b[i, j] *= 1.5


# Other products


@plain(m=500, n=550, l=600, o=650)
def two_mm(tmp: "m,n", a: "m,l", b: "l,n", c: "n,o", d: "m,o"):
    for i in range(m):
        for j in range(n):
            tmp[i, j] = 0.0
            for k in range(l):
                tmp[i, j] += 1.5 * a[i, k] * b[k, j]
    for i in range(m):
        for j in range(o):
            d[i, j] *= 1.2
            for k in range(n):
                d[i, j] += tmp[i, k] * c[k, j]


@plain(m=400, n=450, l=500, o=550, q=600)
def three_mm(a: "m,l", b: "l,n", c: "n,q", d: "q,o", g: "m,o", tmp_ab: "m,n", tmp_cd: "n,o"):
    for i in range(m):
        for j in range(n):
            tmp_ab[i, j] = 0.0
            for k in range(l):
                tmp_ab[i, j] += a[i, k] * b[k, j]
    for i in range(n):
        for j in range(o):
            tmp_cd[i, j] = 0.0
            for k in range(q):
                tmp_cd[i, j] += c[i, k] * d[k, j]
    for i in range(m):
        for j in range(o):
            g[i, j] = 0.0
            for k in range(n):
                g[i, j] += tmp_ab[i, k] * tmp_cd[k, j]


@plain(m=1900, n=2100)
def atax(a: "m,n", x: "n", y: "n", tmp: "m"):
    for j in range(n):
        y[j] = 0.0
    for i in range(m):
        tmp[i] = 0.0
        for j in range(n):
            tmp[i] += a[i, j] * x[j]
        for j in range(n):
            y[j] += a[i, j] * tmp[i]


@plain(m=1900, n=2100)
def bicg(a: "n,m", s: "m", q: "n", p: "m", r: "n"):
    for j in range(m):
        s[j] = 0.0
    for i in range(n):
        q[i] = 0.0
        for j in range(m):
            s[j] += r[i] * a[i, j]
            q[i] += a[i, j] * p[j]


@plain(m=90, n=100, l=110)
def doitgen(a: "m,n,l", c: "l,l", tmp: "l"):
    for r in range(m):
        for q in range(n):
            for p in range(l):
                tmp[p] = 0.0
                for s in range(l):
                    tmp[p] += a[r, q, s] * c[s, p]
            for p in range(l):
                a[r, q, p] = tmp[p]


@plain(n=2000)
def mvt(a: "n,n", x1: "n", x2: "n", y1: "n", y2: "n"):
    for i in range(n):
        for j in range(n):
            x1[i] += a[i, j] * y1[j]
    for i in range(n):
        for j in range(n):
            x2[i] += a[j, i] * y2[j]


# Solvers


@plain(prepare=dominant, n=1000)
def cholesky(a: "n,n"):
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[j, k]
            a[i, j] /= a[j, j]
        for k in range(i):
            a[i, i] -= a[i, k] * a[i, k]
        a[i, i] = sqrt(a[i, i])


@plain(prepare=correlations, n=2000)
def durbin(r: "n", y: "n", tmp: "n"):
    y[0] = -r[0]
    beta = 1.0
    alpha = -r[0]
    for k in range(1, n):
        beta = (1.0 - alpha * alpha) * beta
        total = 0.0
        for i in range(k):
            total += r[k - i - 1] * y[i]
        alpha = -(r[k] + total) / beta
        for i in range(k):
            tmp[i] = y[i] + alpha * y[k - i - 1]
        for i in range(k):
            y[i] = tmp[i]
        y[k] = alpha


@plain(m=600, n=400)
def gramschmidt(a: "m,n", r: "n,n", q: "m,n"):
    for k in range(n):
        square = 0.0
        for i in range(m):
            square += a[i, k] * a[i, k]
        r[k, k] = sqrt(square)
        for i in range(m):
            q[i, k] = a[i, k] / r[k, k]
        for j in range(k + 1, n):
            r[k, j] = 0.0
            for i in range(m):
                r[k, j] += q[i, k] * a[i, j]
            for i in range(m):
                a[i, j] -= q[i, k] * r[k, j]


@plain(prepare=dominant, n=800)
def lu(a: "n,n"):
    for i in range(n):
        for j in range(i):
            for k in range(j):
                a[i, j] -= a[i, k] * a[k, j]
            a[i, j] /= a[j, j]
        for j in range(i, n):
            for k in range(i):
                a[i, j] -= a[i, k] * a[k, j]


@plain(prepare=dominant, n=800)
def ludcmp(a: "n,n", b: "n", x: "n", tmp: "n"):
    for i in range(n):
        for j in range(i):
            w = a[i, j]
            for k in range(j):
                w -= a[i, k] * a[k, j]
            a[i, j] = w / a[j, j]
        for j in range(i, n):
            w = a[i, j]
            for k in range(i):
                w -= a[i, k] * a[k, j]
            a[i, j] = w
    for i in range(n):
        w = b[i]
        for j in range(i):
            w -= a[i, j] * tmp[j]
        tmp[i] = w
    for i in range(n - 1, -1, -1):
        w = tmp[i]
        for j in range(i + 1, n):
            w -= a[i, j] * x[j]
        x[i] = w / a[i, i]


@plain(prepare=dominant, n=3000)
def trisolv(a: "n,n", x: "n", b: "n"):
    for i in range(n):
        x[i] = b[i]
        for j in range(i):
            x[i] -= a[i, j] * x[j]
        x[i] /= a[i, i]


# Filters and dynamic programming


@plain(dtype=np.float32, w=2048, h=1080)
def deriche(image: "w,h", out: "w,h", tmp_forward: "w,h", tmp_back: "w,h"):
    """Recursive smoothing, each way along both axes, with the coefficients for alpha = 0.25."""
    for i in range(w):
        x1 = 0.0
        y1 = 0.0
        y2 = 0.0
        for j in range(h):
            tmp_forward[i, j] = 0.0625 * image[i, j] - 0.0365 * x1 + 1.5576 * y1 - 0.6065 * y2
            x1 = image[i, j]
            y2 = y1
            y1 = tmp_forward[i, j]
    for i in range(w):
        x1 = 0.0
        x2 = 0.0
        y1 = 0.0
        y2 = 0.0
        for j in range(h - 1, -1, -1):
            tmp_back[i, j] = 0.0608 * x1 - 0.0379 * x2 + 1.5576 * y1 - 0.6065 * y2
            x2 = x1
            x1 = image[i, j]
            y2 = y1
            y1 = tmp_back[i, j]
    for i in range(w):
        for j in range(h):
            out[i, j] = tmp_forward[i, j] + tmp_back[i, j]
    for j in range(h):
        x1 = 0.0
        y1 = 0.0
        y2 = 0.0
        for i in range(w):
            tmp_forward[i, j] = 0.0625 * out[i, j] - 0.0365 * x1 + 1.5576 * y1 - 0.6065 * y2
            x1 = out[i, j]
            y2 = y1
            y1 = tmp_forward[i, j]
    for j in range(h):
        x1 = 0.0
        x2 = 0.0
        y1 = 0.0
        y2 = 0.0
        for i in range(w - 1, -1, -1):
            tmp_back[i, j] = 0.0608 * x1 - 0.0379 * x2 + 1.5576 * y1 - 0.6065 * y2
            x2 = x1
            x1 = out[i, j]
            y2 = y1
            y1 = tmp_back[i, j]
    for i in range(w):
        for j in range(h):
            out[i, j] = tmp_forward[i, j] + tmp_back[i, j]


@plain(dtype=np.int32, n=800)
def floyd_warshall(path: "n,n"):
    for k in range(n):
        for i in range(n):
            for j in range(n):
                path[i, j] = min(path[i, j], path[i, k] + path[k, j])


@plain(dtype=np.int32, prepare=bases, n=1000)
def nussinov(sequence: "n", table: "n,n"):
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j], table[i, j - 1])
            table[i, j] = max(table[i, j], table[i + 1, j])
            table[i, j] = max(
                table[i, j], table[i + 1, j - 1] + (1 if i < j - 1 and sequence[i] + sequence[j] == 3 else 0)
            )
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])


# Stencils


@plain(steps=20, n=1000)
def adi(u: "n,n", tmp_v: "n,n", tmp_p: "n,n", tmp_q: "n,n"):
    """Alternating directions: a tridiagonal solve for each column, and then for each row."""
    for t in range(steps):
        for i in range(1, n - 1):
            tmp_v[0, i] = 1.0
            tmp_p[i, 0] = 0.0
            tmp_q[i, 0] = 1.0
            tmp_v[i, 0] = 1.0
            tmp_v[i, n - 1] = 1.0
            for j in range(1, n - 1):
                tmp_p[i, j] = 0.4 / (1.8 - 0.4 * tmp_p[i, j - 1])
                tmp_q[i, j] = (0.2 * u[j, i - 1] + 0.6 * u[j, i] + 0.2 * u[j, i + 1] + 0.4 * tmp_q[i, j - 1]) / (
                    1.8 - 0.4 * tmp_p[i, j - 1]
                )
            tmp_v[n - 1, i] = 1.0
            for j in range(n - 2, 0, -1):
                tmp_v[j, i] = tmp_p[i, j] * tmp_v[j + 1, i] + tmp_q[i, j]
        for i in range(1, n - 1):
            u[i, 0] = 1.0
            tmp_p[i, 0] = 0.0
            tmp_q[i, 0] = 1.0
            for j in range(1, n - 1):
                tmp_p[i, j] = 0.2 / (1.4 - 0.2 * tmp_p[i, j - 1])
                tmp_q[i, j] = (
                    0.4 * tmp_v[i - 1, j] + 0.2 * tmp_v[i, j] + 0.4 * tmp_v[i + 1, j] + 0.2 * tmp_q[i, j - 1]
                ) / (1.4 - 0.2 * tmp_p[i, j - 1])
            u[i, n - 1] = 1.0
            for j in range(n - 2, 0, -1):
                u[i, j] = tmp_p[i, j] * u[i, j + 1] + tmp_q[i, j]


@plain(steps=20, m=2000, n=2600)
def fdtd_2d(ex: "m,n", ey: "m,n", hz: "m,n", source: "steps"):
    for t in range(steps):
        for j in range(n):
            ey[0, j] = source[t]
        for i in range(1, m):
            for j in range(n):
                ey[i, j] -= 0.5 * (hz[i, j] - hz[i - 1, j])
        for i in range(m):
            for j in range(1, n):
                ex[i, j] -= 0.5 * (hz[i, j] - hz[i, j - 1])
        for i in range(m - 1):
            for j in range(n - 1):
                hz[i, j] -= 0.7 * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


@plain(steps=20, n=200)
def heat_3d(a: "n,n,n", b: "n,n,n"):
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    b[i, j, k] = (
                        0.125 * (a[i + 1, j, k] - 2.0 * a[i, j, k] + a[i - 1, j, k])
                        + 0.125 * (a[i, j + 1, k] - 2.0 * a[i, j, k] + a[i, j - 1, k])
                        + 0.125 * (a[i, j, k + 1] - 2.0 * a[i, j, k] + a[i, j, k - 1])
                        + a[i, j, k]
                    )
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                for k in range(1, n - 1):
                    a[i, j, k] = (
                        0.125 * (b[i + 1, j, k] - 2.0 * b[i, j, k] + b[i - 1, j, k])
                        + 0.125 * (b[i, j + 1, k] - 2.0 * b[i, j, k] + b[i, j - 1, k])
                        + 0.125 * (b[i, j, k + 1] - 2.0 * b[i, j, k] + b[i, j, k - 1])
                        + b[i, j, k]
                    )


@plain(steps=500, n=2000)
def jacobi_1d(a: "n", b: "n"):
    for t in range(steps):
        for i in range(1, n - 1):
            b[i] = 0.33333 * (a[i - 1] + a[i] + a[i + 1])
        for i in range(1, n - 1):
            a[i] = 0.33333 * (b[i - 1] + b[i] + b[i + 1])


@plain(steps=20, n=2800)
def jacobi_2d(a: "n,n", b: "n,n"):
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                b[i, j] = 0.2 * (a[i, j] + a[i, j - 1] + a[i, j + 1] + a[i + 1, j] + a[i - 1, j])
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = 0.2 * (b[i, j] + b[i, j - 1] + b[i, j + 1] + b[i + 1, j] + b[i - 1, j])


@plain(steps=20, n=1000)
def seidel_2d(a: "n,n"):
    for t in range(steps):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = (
                    a[i - 1, j - 1] + a[i - 1, j] + a[i - 1, j + 1]
                    + a[i, j - 1] + a[i, j] + a[i, j + 1]
                    + a[i + 1, j - 1] + a[i + 1, j] + a[i + 1, j + 1]
                ) / 9.0  # fmt: skip


if __name__ == "__main__":
    main(TABLE, __doc__)
