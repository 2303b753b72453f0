"""Times the product and a step of AdamW on a few workloads, in under two minutes."""

import argparse

from harness import report, workloads

from parts import product, step

NAMES = ("text10", "text", "onehot", "cells")
PEERS = (product.OURS, "addmm CSR", "sparse.mm", "addmm + SciPy", "EmbeddingBag", "nn.Linear")


def main() -> None:
    options = report.parse(argparse.ArgumentParser(description=__doc__), seconds=0.3)
    loads = (workloads.synthetic(name, workloads.SHAPES[name], 12) for name in NAMES)
    races = (
        [*product.races(load, options, PEERS, weigh=False), step.race(load, "AdamW", options)]
        for load in loads
    )
    report.run_races(races, options)
