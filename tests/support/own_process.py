"""Run test cases in a second process, for rigs that change torch or the host for good."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module

from environment import import_pack

from support import seldom_collect  # noqa: F401


def _call(module, function, arguments):
    import_pack()
    return getattr(import_module(module), function)(*arguments)


@contextmanager
def own_process(module):
    """Yields call(function, *arguments), which runs a function of that module there. This process never imports it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda function, *arguments: process.submit(_call, module, function, arguments).result()
