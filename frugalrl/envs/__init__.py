"""Vector environments behind one interface, whichever library runs them.

make           from an id to environments
base, spec     the `Envs` that a script sees, and the types of what they give and take
observations   from an environment's spaces to a script's arrays; `actions` is the way back
envpool        the two backends; `gymnasium` runs each `single` one here or in a `subprocess`
restore        environments in checkpoints, with `pickling` for the user's own

`atari`, `goals` and `wrappers` hold what is special to those, and `translate` serves a loaded
agent. Only `restore` imports JAX, which worker processes would otherwise wait for.
"""
