"""What works on many runs: sweeps and reports."""
