"""Replacing attributes until the simulation ends."""

from contextlib import ExitStack


def patch_attributes(owner: object, patches: ExitStack, /, **replacements: object) -> None:
    """Set attributes of a module or a class, and restore them when `patches` is closed."""
    for name, value in replacements.items():
        if name in vars(owner):
            patches.callback(setattr, owner, name, vars(owner)[name])
        else:
            patches.callback(delattr, owner, name)
        setattr(owner, name, value)
