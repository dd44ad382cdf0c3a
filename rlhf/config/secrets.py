"""Keep secrets out of everything that a run writes or prints.

A value that came from the environment is stored as the user wrote it, such as `${oc.env:KEY}`.
A credential that was typed into the config is stored as `???`, OmegaConf's mark for a value that
has yet to be given.

An error's message hides whatever came from the environment. Results are changed only for a
credential: a harmless value, such as a group's name, may well occur in a sample or a metric's name.
"""

import functools
import hashlib
import json
import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from rlhf.config.keys import flatten
from rlhf.config.schema import Config

MISSING = "???"
_CREDENTIAL_NAME = re.compile(
    r"((api|access|secret|private)[_-]?key|(api|access|auth|bearer|hf|hub)[_-]?token"
    r"|client[_-]?secret|password|passwd|authorization)$",
    re.IGNORECASE,
)
# These names also have harmless uses, such as `eos_token`, so the value has to look like a key.
_AMBIGUOUS_NAME = re.compile(r"(key|token|secret|auth|credentials?)$", re.IGNORECASE)
_KEY_LIKE_VALUE = re.compile(r"(?=.*\d)[\w.+/=-]{16,}")
_ADDRESS_WITH_CREDENTIAL = re.compile(
    r"\w+://([^/\s@:]*:[^/\s@]+@|\S*[?&][\w-]*(key|token|secret|password|sig|signature)=)",
    re.IGNORECASE,
)
_CREDENTIAL_VARIABLE = re.compile(
    r"(^|_)(secret|pass|passphrase|pw|pwd|cookie|credentials?|login|dsn)$", re.IGNORECASE
)
# No word and no name of a model has such a run of characters.
_RANDOM_TEXT = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12}|[a-z\d]{24}", re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)")

# Replacing a shorter value, such as "1" or "true", would garble unrelated text.
_SHORTEST_SECRET = 6

# Each possible secret that this process has seen, and the text that is shown in its place.
_placeholders: dict[str, str] = {}
# Those of them that are credentials, and the variables that the config has given as one.
_credentials: set[str] = set()
_credential_variables: set[str] = set()


def register_secret(value: str, placeholder: str, is_credential: bool = False) -> None:
    """Make `redact` show `placeholder` wherever `value` appears from now on.

    Results hide it too if it `is_credential`, or if its form or its variable's name says so.
    """
    value = value.strip()
    if len(value) < _SHORTEST_SECRET:
        return
    variable = _VARIABLE.match(placeholder)
    # An error message may quote the value as Python or JSON would write it.
    spellings = (value, repr(value)[1:-1], json.dumps(value)[1:-1])
    _placeholders.update(dict.fromkeys(spellings, placeholder))
    if is_credential or variable is None or _holds_credential(variable[1], value):
        _credentials.update(spellings)


def _holds_credential(variable: str, value: str) -> bool:
    if variable in _credential_variables or _CREDENTIAL_VARIABLE.search(variable):
        return True
    is_one_word = not re.search(r"\s", value.removeprefix("Bearer "))
    return _is_credential(variable, value) or (is_one_word and bool(_RANDOM_TEXT.search(value)))


def redact(text: str) -> str:
    """Return a message with a placeholder in place of each possible secret."""
    return _replace(text, _placeholders)


def redact_credentials(text: str) -> str:
    """Return a result, such as a sample, with a placeholder in place of each credential."""
    return _replace(text, _placeholders.keys() & _credentials)


def _replace(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, _placeholders[secret])
    return text


def stored_form(config: Config) -> dict[str, Any]:
    """Return the config as the nested plain dict that files and trackers may hold.

    The result is a valid recipe: a literal `${` is escaped, so it can be dumped to YAML as it is.
    """
    stored = _escape_interpolations(_values(config))
    for key, written in config.unresolved.items():
        *sections, name = key.split(".")
        parent = stored
        for section in sections:
            parent = parent[section]
        parent[name] = written
    return dict(mask_credentials(stored))


def hidden_value_digests(config: Config) -> dict[str, str]:
    """Return a digest of each value that `stored_form` leaves unresolved, by dotted key.

    A checkpoint keeps these so that `changed_settings` notices a changed environment variable.
    """
    values = _flat_values(config)
    return {key: _digest(key, values[key]) for key in config.unresolved}


def changed_settings(
    saved: Mapping[str, Any], config: Config, saved_digests: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Describe each setting that differs from a saved config, without showing a secret.

    A key that only one side has is no change, since releases add keys.

    Args:
        saved: An earlier `stored_form`, or the resolved values that older checkpoints hold.
        config: The config of this run.
        saved_digests: The `hidden_value_digests` that were saved with it, if there are any.

    Returns:
        For each changed dotted key, a phrase such as "run.seed was 0, now 1".
    """
    saved_values = flatten(saved)
    saved_shown = flatten(mask_credentials(saved))
    shown = flatten(stored_form(config))
    changes = {}
    for key, value in _flat_values(config).items():
        if key not in saved_values:
            continue
        if saved_digests and key in saved_digests:
            is_same = saved_digests[key] == _digest(key, value)
        else:
            is_same = saved_values[key] in (value, shown.get(key, value))
        if is_same:
            continue
        # An older checkpoint holds resolved values, and does not say which were secrets.
        may_hold_secret = not saved_digests and ".kwargs." in key
        may_hold_secret = may_hold_secret and _may_hold_key(saved_values[key])
        if key in config.unresolved or key not in shown or may_hold_secret:
            changes[key] = f"{key} has another value, now {shown.get(key, 'from the environment')}"
        else:
            changes[key] = redact(f"{key} was {saved_shown[key]}, now {shown[key]}")
    return changes


def _may_hold_key(value: Any) -> bool:
    return isinstance(value, str | list) and re.search(r"[\w+/=-]{12}", str(value)) is not None


def register_typed_credentials(values: Mapping[str, Any]) -> list[str]:
    """Make `redact` hide the credentials that were typed into these values, and return them."""
    for name, text in _texts(values):
        if _CREDENTIAL_NAME.search(name):
            _credential_variables.update(_VARIABLE.findall(text))
    credentials = list(typed_credentials(values))
    for credential in credentials:
        register_secret(credential, MISSING)
    return credentials


def typed_credentials(value: Any, name: str = "") -> Iterator[str]:
    """Yield each text, at any depth, that its name or its form marks as a credential."""
    return (text for key, text in _texts(value, name) if _is_credential(key, text))


def _texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text, at any depth, after the name that it has there."""
    if isinstance(value, Mapping):
        for inner_name, inner in value.items():
            yield from _texts(inner, str(inner_name))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, name)
    elif isinstance(value, str):
        yield name, value


def _is_credential(name: str, value: Any) -> bool:
    if not isinstance(value, str) or value in ("", MISSING) or "${" in value:
        return False
    if _CREDENTIAL_NAME.search(name) or _ADDRESS_WITH_CREDENTIAL.match(value):
        return True
    return bool(_AMBIGUOUS_NAME.search(name) and _KEY_LIKE_VALUE.fullmatch(value))


def mask_credentials(value: Any, name: str = "") -> Any:
    """Return nested values with `???` in place of each credential that was typed in."""
    if isinstance(value, Mapping):
        return {key: mask_credentials(inner, str(key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [mask_credentials(item, name) for item in value]
    if _is_credential(name, value):
        return MISSING
    return value


def _escape_interpolations(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _escape_interpolations(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escape_interpolations(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def _values(config: Config) -> dict[str, Any]:
    values = asdict(config)
    del values["unresolved"], values["given"]
    return values


def _flat_values(config: Config) -> dict[str, Any]:
    """Return the values by dotted key, with any whole section that one interpolation gave."""
    nested = _values(config)
    flat = flatten(nested)
    for key in config.unresolved:
        flat[key] = functools.reduce(operator.getitem, key.split("."), nested)
    return flat


def _digest(key: str, value: Any) -> str:
    """Hash slowly, so that a short password is costly to guess from a shared checkpoint."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.scrypt(text.encode(), salt=key.encode(), n=2**14, r=8, p=1, dklen=8).hex()
