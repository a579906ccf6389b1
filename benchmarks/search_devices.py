"""Candidates a minute on several devices, for the same searches.

python benchmarks/search_devices.py [--devices native opencl] [--time-limit SECONDS] [KERNEL ...]
"""

from __future__ import annotations

import argparse
import statistics

import loopwright as lw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=["dg-diff", "gemm", "depthwise-fprop"])
    parser.add_argument("--devices", nargs="+", default=["native", "opencl"])
    parser.add_argument("--time-limit", type=float, default=60)
    options = parser.parse_args()
    ratios = []
    for name in options.kernels:
        rates = []
        for device in options.devices:
            result = lw.tune(lw.kernels.get(name), device=device, time_limit=options.time_limit, store=False)
            rates.append(60 * len(result.trials) / result.elapsed)
            spent = ", ".join(f"{phase} {seconds:.1f} s" for phase, seconds in result.time_spent.items())
            print(f"{name} on {result.device.driver}: {rates[-1]:.0f} a minute ({spent})", flush=True)
        ratios.append(rates[0] / rates[-1])
    print(f"First over last: {', '.join(f'{ratio:.2f}' for ratio in ratios)}; {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
