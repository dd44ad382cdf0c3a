"""Turn merged keys into a typed `Config`, noting which values came from the environment."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, cast

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from omegaconf.resolvers import oc

from rlhf.config.checks import check_ranges
from rlhf.config.keys import (
    OPEN_SECTIONS,
    OPTIONS,
    SECTIONS,
    Tag,
    schema_key,
    tagged,
    takes_text_list,
    with_changes,
)
from rlhf.config.layers import Layer
from rlhf.config.schema import Config
from rlhf.config.secrets import register_secret, register_typed_credentials
from rlhf.errors import UserError, first_line

_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|AUTH)(_|$)", re.IGNORECASE)

OmegaConf.register_new_resolver("floor_divide", lambda a, b: int(a) // int(b), replace=True)


def to_node(values: Layer) -> DictConfig:
    """Lay the values over the schema's defaults. Types are checked, and nothing is resolved."""
    register_typed_credentials(values)
    node = OmegaConf.structured(Config)
    for section in ["", *SECTIONS]:
        OmegaConf.set_readonly(OmegaConf.select(node, section), False)
    for key, value in values.items():
        try:
            OmegaConf.update(node, key, _normalized(key, value), force_add=True)
        except (OmegaConfBaseException, ValueError) as error:
            raise UserError(f"Bad value for {key}: {first_line(error)}") from error
    return cast(DictConfig, node)


def _normalized(key: str, value: Any) -> Any:
    if value is None and key + "." in OPEN_SECTIONS:
        return {}
    if key == "optim.lr" and type(value) is int:
        return float(value)  # OmegaConf converts nothing for an option of two types.
    if not isinstance(value, str):
        return value
    if key in tagged(Tag.PATH):
        return os.path.expanduser(value)
    if takes_text_list(key) and not value.startswith("${") and value != "???":
        return [value]
    return value


def resolve(values: Layer) -> Config:
    """Return the config with every interpolation resolved and every range checked."""
    node = to_node(values)
    with hiding_environment_on_error():
        try:
            config = cast(Config, OmegaConf.to_object(node))
        except MissingMandatoryValue as error:
            raise UserError(
                f"{error.full_key} has no value. Give it one; for a secret, which a saved config "
                f"leaves out, write {error.full_key}='${{oc.env:VARIABLE}}'."
            ) from None
        except OmegaConfBaseException as error:
            raise UserError(f"Bad value for {error.full_key}: {first_line(error)}") from None
        config = _with_numbers(config)
        check_ranges(config)
    return replace(config, unresolved=_find_unresolved(node, values))


def _with_numbers(config: Config) -> Config:
    """OmegaConf leaves digits as text, such as a variable's, where an option also takes a word."""
    for key, kind in (("update.microbatch_tokens", int), ("optim.lr", float)):
        with suppress(ValueError):
            config = with_changes(config, {key: kind(attrgetter(key)(config))})
    return config


def _find_unresolved(node: DictConfig, values: Layer) -> dict[str, Any]:
    """Return the written text of each value that must not be stored, and register its secrets."""
    credentials = register_typed_credentials(values)
    unresolved = {}
    for key, written in values.items():
        if "${" not in str(written):
            continue
        with watching_environment() as variables:
            value = OmegaConf.select(node, key)
            if isinstance(value, Container):
                value = OmegaConf.to_container(value, resolve=True)
        if _is_number_or_choice(key):
            continue  # It cannot be a secret, and the record of the run needs it.
        for name, content in variables.items():
            if _may_be_secret(name, content, key, value):
                register_variables({name: content})
        if variables or any(credential in str(value) for credential in credentials):
            unresolved[key] = written
    return unresolved


def _is_number_or_choice(key: str) -> bool:
    if key not in OPTIONS:
        return False
    number_types = (int, float, bool, int | None, float | None, bool | None)
    return OPTIONS[key].type in number_types or bool(OPTIONS[key].metadata["choices"])


def _may_be_secret(variable: str, content: str, key: str, value: Any) -> bool:
    """Whether messages must hide what a variable holds, given the key and value that use it."""
    if _SECRET_VARIABLE.search(variable):
        return True
    if schema_key(key) in tagged(Tag.PATH | Tag.PUBLIC) and "://" not in str(value):
        return False
    is_folder = os.path.isabs(content) and os.path.isdir(content)
    is_fraction = re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", content) is not None
    return not is_folder and not is_fraction


@contextmanager
def hiding_environment_on_error() -> Iterator[None]:
    """After an error, treat each variable that was read as a secret: the message may quote it."""
    with watching_environment() as variables:
        try:
            yield
        except Exception:
            register_variables(variables)
            raise


def register_variables(variables: dict[str, str]) -> None:
    """Make `redact` show each of these environment variables by name."""
    for name, content in variables.items():
        register_secret(content, f"${{oc.env:{name}}}")


@contextmanager
def watching_environment() -> Iterator[dict[str, str]]:
    """Yield a dict that gains each environment variable that `${oc.env:...}` reads."""
    variables: dict[str, str] = {}

    def read_variable(name: str, *default: Any) -> str | None:
        if name in os.environ:
            variables[name] = os.environ[name]
        return oc.env(name, *default)

    OmegaConf.register_new_resolver("oc.env", read_variable, replace=True)
    try:
        yield variables
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
