"""Importing this makes the slow imports with the garbage collector off, which saves a fifth of their time."""

import gc
import importlib

_SLOW_MODULES = ("instar.models.loading", "transformers.modeling_utils")

gc.disable()
for name in _SLOW_MODULES:
    importlib.import_module(name)
gc.freeze()  # later collections skip all that the imports made
gc.enable()
