"""The functions of helpers.py, with sign_script.py for their default script."""

from functools import partial

import helpers
import sign_script

train = partial(helpers.train, script=sign_script)
train_until = partial(helpers.train_until, script=sign_script)
evaluate = partial(helpers.evaluate, script=sign_script)
