"""Chains of elementwise, stencil and tensor-product nests through temporaries, beside gcc and Polly.

python benchmarks/loop_nests_chains.py [ROW ...] [--time-limit SECONDS] [--first]
"""
# ruff: noqa: E741, F821

import numpy as np
from loop_nests_peers import main
from loop_nests_source import collection

CHAINS, plain = collection()


@plain(n=8_000_003)
def polynomial(x: "n", z: "n", y: "n", tmp1: "n", tmp2: "n", tmp3: "n", tmp4: "n"):
    for i in range(n):
        tmp1[i] = 2.0 * x[i] + z[i]
    for i in range(n):
        tmp2[i] = tmp1[i] * tmp1[i] + 1.0
    for i in range(n):
        tmp3[i] = tmp2[i] * x[i] - tmp1[i]
    for i in range(n):
        tmp4[i] = tmp3[i] * 0.5 + tmp2[i]
    for i in range(n):
        y[i] = tmp4[i] * z[i]


@plain(as_generated=True, e=150_001, p=20)
def gas_flux(
    rho: "e,p", mom: "e,p", energy: "e,p", f1: "e,p", f2: "e,p", tmp_u: "e,p", tmp_kinetic: "e,p", tmp_p: "e,p"
):
    for k in range(e):
        for i in range(p):
            tmp_u[k, i] = mom[k, i] / (1.0 + rho[k, i])
    for k in range(e):
        for i in range(p):
            tmp_kinetic[k, i] = 0.5 * mom[k, i] * tmp_u[k, i]
    for k in range(e):
        for i in range(p):
            tmp_p[k, i] = 0.4 * (energy[k, i] - tmp_kinetic[k, i])
    for k in range(e):
        for i in range(p):
            f1[k, i] = mom[k, i] * tmp_u[k, i] + tmp_p[k, i]
    for k in range(e):
        for i in range(p):
            f2[k, i] = (energy[k, i] + tmp_p[k, i]) * tmp_u[k, i]


@plain(n=6_000_001)
def smoothing_1d(x: "n", y: "n", tmp1: "n", tmp2: "n", tmp3: "n"):
    for i in range(1, n - 1):
        tmp1[i] = 0.25 * (x[i - 1] + 2.0 * x[i] + x[i + 1])
    for i in range(2, n - 2):
        tmp2[i] = 0.25 * (tmp1[i - 1] + 2.0 * tmp1[i] + tmp1[i + 1])
    for i in range(3, n - 3):
        tmp3[i] = 0.25 * (tmp2[i - 1] + 2.0 * tmp2[i] + tmp2[i + 1])
    for i in range(4, n - 4):
        y[i] = 0.25 * (tmp3[i - 1] + 2.0 * tmp3[i] + tmp3[i + 1])


@plain(dtype=np.float32, m=3001, n=4003)
def unsharp_mask(x: "m,n", y: "m,n", tmp_rows: "m,n", tmp_blur: "m,n", tmp_sharp: "m,n"):
    for i in range(m):
        for j in range(2, n - 2):
            tmp_rows[i, j] = 0.0625 * (x[i, j - 2] + x[i, j + 2] + 4.0 * (x[i, j - 1] + x[i, j + 1]) + 6.0 * x[i, j])
    for i in range(2, m - 2):
        for j in range(2, n - 2):
            near = tmp_rows[i - 1, j] + tmp_rows[i + 1, j]
            tmp_blur[i, j] = 0.0625 * (tmp_rows[i - 2, j] + tmp_rows[i + 2, j] + 4.0 * near + 6.0 * tmp_rows[i, j])
    for i in range(2, m - 2):
        for j in range(2, n - 2):
            tmp_sharp[i, j] = 2.5 * x[i, j] - 1.5 * tmp_blur[i, j]
    for i in range(2, m - 2):
        for j in range(2, n - 2):
            y[i, j] = fmax(0.0, fmin(1.0, tmp_sharp[i, j]))


@plain(m=2001, n=2503)
def corners(x: "m,n", y: "m,n", tmp_x: "m,n", tmp_y: "m,n", tmp_xx: "m,n", tmp_yy: "m,n", tmp_xy: "m,n"):
    for i in range(1, m - 1):
        for j in range(1, n - 1):
            tmp_x[i, j] = x[i - 1, j + 1] - x[i - 1, j - 1] + 2.0 * (x[i, j + 1] - x[i, j - 1])
            tmp_x[i, j] += x[i + 1, j + 1] - x[i + 1, j - 1]
    for i in range(1, m - 1):
        for j in range(1, n - 1):
            tmp_y[i, j] = x[i + 1, j - 1] - x[i - 1, j - 1] + 2.0 * (x[i + 1, j] - x[i - 1, j])
            tmp_y[i, j] += x[i + 1, j + 1] - x[i - 1, j + 1]
    for i in range(1, m - 1):
        for j in range(1, n - 1):
            tmp_xx[i, j] = tmp_x[i, j] * tmp_x[i, j]
            tmp_yy[i, j] = tmp_y[i, j] * tmp_y[i, j]
            tmp_xy[i, j] = tmp_x[i, j] * tmp_y[i, j]
    for i in range(2, m - 2):
        for j in range(2, n - 2):
            xx = sum(tmp_xx[i + a - 1, j + b - 1] for a in range(3) for b in range(3))
            yy = sum(tmp_yy[i + a - 1, j + b - 1] for a in range(3) for b in range(3))
            xy = sum(tmp_xy[i + a - 1, j + b - 1] for a in range(3) for b in range(3))
            y[i, j] = xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


@plain(l=64, m=301, n=303)
def horizontal_diffusion(u: "l,m,n", c: "l,m,n", out: "l,m,n", tmp_lap: "l,m,n", tmp_x: "l,m,n", tmp_y: "l,m,n"):
    for k in range(l):
        for i in range(1, m - 1):
            for j in range(1, n - 1):
                tmp_lap[k, i, j] = 4.0 * u[k, i, j] - u[k, i - 1, j] - u[k, i + 1, j] - u[k, i, j - 1] - u[k, i, j + 1]
    for k in range(l):
        for i in range(2, m - 2):
            for j in range(1, n - 2):
                f = tmp_lap[k, i, j + 1] - tmp_lap[k, i, j]
                tmp_x[k, i, j] = 0.0 if f * (u[k, i, j + 1] - u[k, i, j]) > 0.0 else f
    for k in range(l):
        for i in range(1, m - 2):
            for j in range(2, n - 2):
                f = tmp_lap[k, i + 1, j] - tmp_lap[k, i, j]
                tmp_y[k, i, j] = 0.0 if f * (u[k, i + 1, j] - u[k, i, j]) > 0.0 else f
    for k in range(l):
        for i in range(2, m - 2):
            for j in range(2, n - 2):
                f = tmp_x[k, i, j] - tmp_x[k, i, j - 1] + tmp_y[k, i, j] - tmp_y[k, i - 1, j]
                out[k, i, j] = u[k, i, j] - c[k, i, j] * f


@plain(as_generated=True, n=190)
def divergence_of_flux(u: "n,n,n", c: "n,n,n", out: "n-2,n-2,n-2", tmp_x: "n,n,n", tmp_y: "n,n,n", tmp_z: "n,n,n"):
    for i in range(n - 1):
        for j in range(n):
            for k in range(n):
                tmp_x[i, j, k] = (c[i + 1, j, k] + c[i, j, k]) * (u[i + 1, j, k] - u[i, j, k])
    for i in range(n):
        for j in range(n - 1):
            for k in range(n):
                tmp_y[i, j, k] = (c[i, j + 1, k] + c[i, j, k]) * (u[i, j + 1, k] - u[i, j, k])
    for i in range(n):
        for j in range(n):
            for k in range(n - 1):
                tmp_z[i, j, k] = (c[i, j, k + 1] + c[i, j, k]) * (u[i, j, k + 1] - u[i, j, k])
    for i in range(n - 2):
        for j in range(n - 2):
            for k in range(n - 2):
                out[i, j, k] = (
                    (tmp_x[i + 1, j + 1, k + 1] - tmp_x[i, j + 1, k + 1])
                    + (tmp_y[i + 1, j + 1, k + 1] - tmp_y[i + 1, j, k + 1])
                    + (tmp_z[i + 1, j + 1, k + 1] - tmp_z[i + 1, j + 1, k])
                )


@plain(n=171)
def heat_3d_thrice(u: "n,n,n", y: "n,n,n", tmp1: "n,n,n", tmp2: "n,n,n"):
    for i in range(1, n - 1):
        for j in range(1, n - 1):
            for k in range(1, n - 1):
                near = u[i - 1, j, k] + u[i + 1, j, k] + u[i, j - 1, k] + u[i, j + 1, k]
                tmp1[i, j, k] = 0.4 * u[i, j, k] + 0.1 * (near + u[i, j, k - 1] + u[i, j, k + 1])
    for i in range(2, n - 2):
        for j in range(2, n - 2):
            for k in range(2, n - 2):
                near = tmp1[i - 1, j, k] + tmp1[i + 1, j, k] + tmp1[i, j - 1, k] + tmp1[i, j + 1, k]
                tmp2[i, j, k] = 0.4 * tmp1[i, j, k] + 0.1 * (near + tmp1[i, j, k - 1] + tmp1[i, j, k + 1])
    for i in range(3, n - 3):
        for j in range(3, n - 3):
            for k in range(3, n - 3):
                near = tmp2[i - 1, j, k] + tmp2[i + 1, j, k] + tmp2[i, j - 1, k] + tmp2[i, j + 1, k]
                y[i, j, k] = 0.4 * tmp2[i, j, k] + 0.1 * (near + tmp2[i, j, k - 1] + tmp2[i, j, k + 1])


@plain(e=12_001, p=8)
def interpolation(u: "e,p,p,p", b: "p,p", v: "e,p,p,p", tmp1: "e,p,p,p", tmp2: "e,p,p,p"):
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    tmp1[c, i, j, k] = 0.0
                    for l in range(p):
                        tmp1[c, i, j, k] += b[i, l] * u[c, l, j, k]
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    tmp2[c, i, j, k] = 0.0
                    for l in range(p):
                        tmp2[c, i, j, k] += b[j, l] * tmp1[c, i, l, k]
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    v[c, i, j, k] = 0.0
                    for l in range(p):
                        v[c, i, j, k] += b[k, l] * tmp2[c, i, j, l]


@plain(as_generated=True, e=20_001, p=6)
def spectral_laplacian(
    u: "e,p,p,p", d: "p,p", g: "e,p,p,p", w: "e,p,p,p", tmp_r: "e,p,p,p", tmp_s: "e,p,p,p", tmp_t: "e,p,p,p"
):
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    tmp_r[c, i, j, k] = g[c, i, j, k] * sum(d[i, l] * u[c, l, j, k] for l in range(p))
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    tmp_s[c, i, j, k] = g[c, i, j, k] * sum(d[j, l] * u[c, i, l, k] for l in range(p))
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    tmp_t[c, i, j, k] = g[c, i, j, k] * sum(d[k, l] * u[c, i, j, l] for l in range(p))
    for c in range(e):
        for i in range(p):
            for j in range(p):
                for k in range(p):
                    w[c, i, j, k] = sum(
                        d[l, i] * tmp_r[c, l, j, k] + d[l, j] * tmp_s[c, i, l, k] + d[l, k] * tmp_t[c, i, j, l]
                        for l in range(p)
                    )


@plain(e=100_003, p=5, q=7)
def mass_2d(u: "e,p,p", b: "q,p", w: "e,q,q", v: "e,p,p", tmp1: "e,q,p", tmp2: "e,q,q", tmp3: "e,q,p"):
    for c in range(e):
        for i in range(q):
            for j in range(p):
                total = 0.0
                for k in range(p):
                    total += b[i, k] * u[c, k, j]
                tmp1[c, i, j] = total
    for c in range(e):
        for i in range(q):
            for j in range(q):
                total = 0.0
                for k in range(p):
                    total += b[j, k] * tmp1[c, i, k]
                tmp2[c, i, j] = w[c, i, j] * total
    for c in range(e):
        for i in range(q):
            for j in range(p):
                total = 0.0
                for k in range(q):
                    total += b[k, j] * tmp2[c, i, k]
                tmp3[c, i, j] = total
    for c in range(e):
        for i in range(p):
            for j in range(p):
                total = 0.0
                for k in range(q):
                    total += b[k, i] * tmp3[c, k, j]
                v[c, i, j] = total


@plain(as_generated=True, e=100_003, p=20, q=35)
def nonlinear_projection(u: "e,p", up: "q,p", down: "p,q", jac: "e", v: "e,p", tmp_u: "e,q", tmp_f: "e,q"):
    for c in range(e):
        for i in range(q):
            tmp_u[c, i] = sum(up[i, j] * u[c, j] for j in range(p))
    for c in range(e):
        for i in range(q):
            tmp_f[c, i] = 0.5 * jac[c] * tmp_u[c, i] * tmp_u[c, i]
    for c in range(e):
        for i in range(p):
            v[c, i] = sum(down[i, j] * tmp_f[c, j] for j in range(q))


@plain(dtype=np.float32, m=8001, n=1003)
def row_normalisation(x: "m,n", gain: "n", y: "m,n", tmp_mean: "m", tmp_centred: "m,n", tmp_square: "m"):
    for i in range(m):
        tmp_mean[i] = 0.0
        for j in range(n):
            tmp_mean[i] += x[i, j]
    for i in range(m):
        for j in range(n):
            tmp_centred[i, j] = x[i, j] - tmp_mean[i] / n
    for i in range(m):
        tmp_square[i] = 0.0
        for j in range(n):
            tmp_square[i] += tmp_centred[i, j] * tmp_centred[i, j]
    for i in range(m):
        for j in range(n):
            y[i, j] = gain[j] * tmp_centred[i, j] / sqrt(tmp_square[i] / n + 1e-5)


if __name__ == "__main__":
    main(CHAINS, __doc__)
