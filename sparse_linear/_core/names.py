"""A pickle names each class and function by its module, so that should be a public one."""

import inspect
import sys


def publish(module_name: str, *stored: type, formerly: str = "") -> None:
    """Gives the module's name to all in its `__all__`, and to private classes that get pickled.

    `formerly` lists the private modules below it, now gone, that released pickles name.
    """
    module = sys.modules[module_name]
    for member in (getattr(module, name, None) for name in module.__all__):
        if inspect.isclass(member) or inspect.isfunction(member):
            member.__module__ = module_name
    for kind in stored:
        kind.__module__, kind.__qualname__ = module_name, f"_{kind.__name__.lstrip('_')}"
        setattr(module, kind.__qualname__, kind)
    sys.modules.update({f"{module_name}.{name}": module for name in formerly.split()})
