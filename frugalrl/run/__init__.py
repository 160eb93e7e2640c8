"""The training loop's clock: when to collect, log, evaluate, save and stop."""
