"""Time `order_from_interactions` on made-up interactions, and print the process's peak memory.

python -m benchmarks.ordering_scale 10000000 100000000
"""

import argparse
import resource
import time

import numpy as np

from flowtt_torchrec import order_from_interactions

COMMUNITIES = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ids", type=int, help="there are as many contexts")
    parser.add_argument("interactions", type=int)
    parser.add_argument("--refine", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    # A context takes ids from the residue class that it is in itself.
    random = np.random.default_rng(0)
    contexts = random.integers(arguments.ids, size=arguments.interactions)
    ids = random.integers(arguments.ids // COMMUNITIES, size=arguments.interactions)
    ids *= COMMUNITIES
    ids += contexts % COMMUNITIES

    wall, cpu = time.monotonic(), time.process_time()
    order = order_from_interactions(ids, contexts, arguments.ids, refine=arguments.refine)
    wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    community = order.argsort().numpy() % COMMUNITIES
    print(f"{wall:.0f} s, {cpu:.0f} s of CPU; peak {peak / 1e9:.1f} GB with the int64 inputs")
    print(f"{np.mean(community[1:] == community[:-1]):.1%} of neighbouring rows are of one community")


if __name__ == "__main__":
    main()
