"""Credentials among the flags, which are used and never written down."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
_NAME = (
    r"(?!(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop)[_-]token)"  # which are of a vocabulary
    r"(?:[\w-]*?[_-])?(?:(?:api|access|secret|private|license|auth)[_-]?(?:key|token)"
    r"|token|secret|password|passwd|passphrase|credentials?|auth|authorization)"
)
_FORMS = [
    rf"^(?:--)?{_NAME}=(['\"]?)(?P<secret>.+)\1$",  # api_key=..., as a word of its own
    rf"(['\"]){_NAME}\1\s*:\s*(['\"])(?P<secret>.+?)\2",  # in a dict
    rf"[?&;\s]{_NAME}=(['\"]?)(?P<secret>[^&;\s'\"]+)",  # in a URL's query, or in a sentence
    r"://[^/\s:@]*:(?P<secret>[^/\s]+)@",  # in scheme://user:password@host
]
_PATTERNS = [re.compile(form, re.IGNORECASE | re.DOTALL) for form in _FORMS]
_SETTING = re.compile(r"(?i)true|false|none|[-\d.]{1,5}|[\[(][-\d., ]*[])]")  # as in secret=[4,2]
_SHORTEST = 6  # a shorter credential would be found in any text

known: dict[str, str] = {}  # those of this process, each under a name that says where it stood


def hidden(text: str) -> str:
    """A word of a flag, or any other text, without the credentials in it."""
    for secret in known.values():
        text = text.replace(secret, HIDDEN)
    return _by_form(text)


def hidden_flag(word: str) -> str:
    """Such as --env-kwargs=api_key=..., with its name spelled with dashes."""
    name, _, value = word.partition("=")
    return _by_form(f"{name.replace('_', '-')}={_by_form(value)}")


def hidden_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _hidden_value(name, value) for name, value in settings.items()}


def remember(settings: Mapping[str, Any]) -> None:
    """So that they are also kept out of error messages and saved environments."""
    for name, value in settings.items():
        for word in value if isinstance(value, tuple | list) else [f"{name}={value}"]:
            found = [match["secret"] for p in _PATTERNS for match in p.finditer(str(word))]
            for number, secret in enumerate(found):
                if len(secret) >= _SHORTEST and secret != HIDDEN:
                    known[f"{name} {str(word).partition('=')[0]} {number}"] = secret


def _hidden_value(name: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_by_form(word) if isinstance(word, str) else word for word in value)
    return _by_form(f"{name}={value}").partition("=")[2] if isinstance(value, str) else value


def _by_form(word: str) -> str:
    for pattern in _PATTERNS:
        word = pattern.sub(_without_secret, word)
    return word


def _without_secret(match: re.Match[str]) -> str:
    is_pin = match["secret"].isdigit() and "pass" in match[0].lower()
    if _SETTING.fullmatch(match["secret"]) and not is_pin:
        return match[0]
    start, end = (place - match.start() for place in match.span("secret"))
    return match[0][:start] + HIDDEN + match[0][end:]
