"""Data sets, baselines, timing and the command-line harness that the experiments share."""
