"""The machine: its memory, devices, processes and signals, and the jitted update."""
