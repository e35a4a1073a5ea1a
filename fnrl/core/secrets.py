"""Values whose names mark them as secrets, such as `api_key`. They are never stored or shown."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

WITHHELD = "<secret>"  # what stands in for one
_SHORTEST_HIDDEN = 4  # a shorter one would garble any message
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_ENDING = re.compile(
    r"(password|passwd|passphrase|passcode|secret|credential|authorization|bearer)s?$"
    r"|(api|access|secret|private|auth|licen[cs]e|ssh|client|account|subscription|encryption"
    r"|signing|app|service|session|openai|wandb|aws)_?(key|token)s?$"
    r"|(^|_)(token|auth|pwd)$"
)
# Counts, switches, and the tokens of a language model.
_NO_SECRET = re.compile(
    r"(^|_)(num|n|max|min|per|has|is|use)_"
    r"|(^|_)(pad|eos|bos|unk|sep|mask|cls|start|stop|end|first|last|next|goal|target)_token$"
)
_QUOTING = re.compile(r"raised |Error\b|Traceback")
_seen: set[str] = set()


def is_secret(name: Any, value: Any) -> bool:
    """By the last words of the name, so `key_reward` and `num_tokens` are none."""
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    words = "_".join(_WORDS.findall(name)).lower()
    return bool(_SECRET_ENDING.search(words)) and not _NO_SECRET.search(words)


def withheld(value: Any) -> Any:
    """A copy of nested dicts and lists, with `WITHHELD` in place of each secret."""
    if isinstance(value, Mapping):
        return {k: WITHHELD if is_secret(k, x) else withheld(x) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return [WITHHELD if is_secret(name, x) else withheld(x) for name, x in _parts(value)]
    return value


def secrets_in(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each one with its path, such as `server.token`. In a list, a place stands for the name."""
    for place, (name, part) in enumerate(_parts(value)):
        own = f"{path}{name if isinstance(value, Mapping) else place}"
        if is_secret(name, part) or (isinstance(part, str) and part == WITHHELD):
            yield own, part
        else:
            yield from secrets_in(part, own + ".")


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    """With their names, which a named tuple has too."""
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", [None] * len(value)), value, strict=True)
    return value.items() if isinstance(value, Mapping) else ()


def keep_out_of_messages(env_kwargs: Mapping[str, Any]) -> None:
    """From now on. An environment's own error may quote its arguments, as `gymnasium.make` does."""
    for _, secret in secrets_in(env_kwargs):
        _seen.update(text for text in _texts(secret) if len(text) >= _SHORTEST_HIDDEN)


def without_secrets(message: str) -> str:
    """One that is a plain word may be among fnrl's own too, so it goes only from a quoted error."""
    for text in sorted(_seen, key=len, reverse=True):
        quoted = _QUOTING.search(message)
        start = 0 if not text.isalpha() else quoted.end() if quoted else len(message)
        message = message[:start] + message[start:].replace(text, WITHHELD)
    return message


def _texts(secret: Any) -> list[str]:
    if isinstance(secret, Mapping | list | tuple):
        parts = secret.values() if isinstance(secret, Mapping) else secret
        return [text for part in parts for text in _texts(part)]
    return [str(secret), repr(secret).strip("'\"")]
