"""Many runs of one script, over a grid of flags and seeds. `sweep.py` is the public way in."""
