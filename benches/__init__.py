"""Benchmarks of Pennon beside the reference server. `docs/benchmarks.md` has the method."""
