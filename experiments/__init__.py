"""The study and the benchmarks. Each module runs as `python -m experiments.NAME`."""
