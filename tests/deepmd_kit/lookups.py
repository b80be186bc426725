"""Remembers two lookups that stock repeats for every run, and that are almost half the time of a tiny one.

Neither depends on the run, and accum has no part in either. The real commands run without this.
"""

import copy
import functools


@functools.cache
def remember():
    from deepmd.utils import argcheck, econf_embd

    econf_embd.element = functools.cache(econf_embd.element)  # an SQL query for an atomic number
    build = argcheck.model_args
    schema = build()

    def model_args(*args, **kwargs):
        # A copy, because stock renames it for multi-task inputs.
        return build(*args, **kwargs) if args or kwargs else copy.copy(schema)

    argcheck.model_args = model_args
