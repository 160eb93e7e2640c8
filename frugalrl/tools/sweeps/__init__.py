"""Many runs over scripts and a grid of flags and seeds. `sweep.py` is the public way in."""
