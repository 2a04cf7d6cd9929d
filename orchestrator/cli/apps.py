"""Finds the APP that a service is pointed at."""

import importlib
import os
import sys

from orchestrator.errors import InvalidInput, suggest
from orchestrator.jobs.app import App


def load_app(reference: str) -> App:
    """`module:attribute`, from the working directory. An error in the user's own code keeps its traceback."""
    name, _, attribute = reference.partition(":")
    name, attribute = name.removesuffix(".py").removeprefix("./").replace("/", "."), attribute or "app"
    if not all(name.split(".")):
        raise InvalidInput(f"APP is {reference!r}. Write it as module:attribute, like jobs:app.")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = suggest(name, (file.removesuffix(".py") for file in os.listdir() if file.endswith(".py")))
        raise InvalidInput(f"There is no module {name!r} in {os.getcwd()}. APP is module:attribute.{hint}") from None
    app = getattr(module, attribute, None)
    if not isinstance(app, App):
        apps = [f"{name}:{found}" for found, value in vars(module).items() if isinstance(value, App)]
        raise InvalidInput(f"{reference} is not an App. " + (f"Use {apps[0]}." if apps else "Define `app = App()`."))
    return app
