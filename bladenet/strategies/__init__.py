"""Aggregation strategies: one module each, and the table that lists them.

The interface is `bladenet.consensus.strategy.AggregationStrategy`.
"""

# From a `--defence` name to "module:function" in this package. The function takes the fraction of
# attackers and returns a `Scheme`. Entries are strings so that `--help` imports no strategy.
STRATEGIES = {
    "default": "base:build_default_scheme",
    "published": "fedavg:build_published_scheme",
    "none": "fedavg:build_scheme",
    "median": "median:build_scheme",
    "trimmed-mean": "trimmed_mean:build_scheme",
    "multi-krum": "multi_krum:build_scheme",
    "fltrust": "fltrust:build_scheme",
}
