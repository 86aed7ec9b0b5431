"""Each module is one suite: a `run(bench)` that measures, and holds the results to its targets."""
