"""Makes a test server copy what a node shows as soon as the node returns, as ComfyUI does from about 0.40."""

import copy

import execution

NODE_CLASS_MAPPINGS = {}
_from_returns = execution.get_output_from_returns


def _copying(*arguments, **options):
    output, ui, *others = _from_returns(*arguments, **options)
    return output, copy.deepcopy(ui), *others


execution.get_output_from_returns = _copying
