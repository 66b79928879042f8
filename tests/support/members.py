"""Find the members of ComfyUI's objects that some source uses."""

import ast
import contextlib
import contextvars
import functools
import logging
import pathlib
import re
import types

import torch
from PIL import Image, ImageFont

_PYTHON = (
    str,
    dict,
    list,
    set,
    float,
    type,
    OSError,
    AttributeError,
    types.FunctionType,
    types.MethodType,
    types.CellType,
    types.CodeType,
)
_LIBRARIES = (
    *(
        re.Pattern,
        re.Match,
        pathlib.Path,
        functools.partial,
        contextlib.ExitStack,
        contextvars.ContextVar,
        logging.Logger,
    ),
    *(torch.Tensor, torch.nn.Linear(1, 1), torch.dtype, torch.finfo, Image.Image, ImageFont.FreeTypeFont),
)
# torch.compile's wrapper has the last.
_NOT_THE_HOSTS = {name for kind in (*_PYTHON, *_LIBRARIES) for name in dir(kind)} | {"__bases__", "_orig_mod"}


def declared_members(paths):
    """The names of the methods and fields of every class in these files."""
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _name(node.value) == "self":
                names.add(node.attr)
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef):
                    names.add(member.name)
                elif isinstance(member, ast.AnnAssign):
                    names.add(_name(member.target))
                elif isinstance(member, ast.Assign):
                    names.update(map(_name, member.targets))
    return names


def foreign_members(source, ours):
    """The members that are no library's and not ours. One of a parameter typed Any, or of host(), is never ours."""
    tree = ast.parse(source)
    imported = {node.asname or node.name.partition(".")[0] for node in ast.walk(tree) if isinstance(node, ast.alias)}
    found = set()
    for function in ast.walk(tree):
        if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        parameters = [*function.args.args, *function.args.kwonlyargs]
        foreign = {"host", "running_server", *(one.arg for one in parameters if _name(one.annotation) == "Any")}
        for root, member in _uses(function):
            if root in foreign or (root not in imported and member not in ours):
                found.add(member)
    return found - _NOT_THE_HOSTS


def _uses(function):
    """Each member that is used, with the name that its chain starts from."""
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute):
            yield _root(node.value), node.attr
        elif isinstance(node, ast.Call) and _name(node.func) in ("getattr", "hasattr", "setattr"):
            owner, member = node.args[:2]
            if isinstance(member, ast.Constant):
                yield _root(owner), member.value


def _root(node):
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return _name(node)


def _name(node):
    return node.id if isinstance(node, ast.Name) else ""
