"""Credentials among the flags, which are used and never written down."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<hidden>"
_NAME = (
    r"(?!(?:pad|eos|bos|unk|sep|cls|mask|start|end|stop)[_-]token)"  # which are of a vocabulary
    r"(?P<name>(?:[\w-]*?[_-]|\w+?(?=(?-i:[A-Z][a-z])))?"  # as in hf_token or clientSecret
    r"(?:(?:api|access|secret|private|license|auth)[_-]?(?:key|token)"
    r"|key|token|secret|password|passwd|passphrase|credentials?|auth|authorization))"
)
_FORMS = [
    rf"^(?:--)?{_NAME}=(?P<quote>['\"]?)(?P<secret>.+)(?P=quote)$",  # as a word of its own
    rf"(['\"]){_NAME}\1\s*:\s*(?P<quote>['\"])(?P<secret>.+?)(?P=quote)",  # in a dict
    rf"[?&;\s]{_NAME}=(['\"]?)(?P<secret>[^&;\s'\"]+)",  # in a URL's query, or in a sentence
    r"://[^/\s:@]*:(?P<secret>[^/\s]+)@",  # in scheme://user:password@host
]
_PATTERNS = [re.compile(form, re.IGNORECASE | re.DOTALL) for form in _FORMS]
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
    """So that they, and those of the process's variables, stay out of messages and pickles."""
    for name, value in {
        **settings,
        "variable": [f"{k}={v}" for k, v in os.environ.items()],
    }.items():
        for word in value if isinstance(value, tuple | list) else [f"{name}={value}"]:
            matches = [match for pattern in _PATTERNS for match in pattern.finditer(str(word))]
            for number, secret in enumerate(x["secret"] for x in matches if _is_secret(x)):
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


def _is_secret(match: re.Match[str]) -> bool:
    """A task may have a `token` such as BTC, or an `obs_key`, and those tell its runs apart."""
    name, value = (match.groupdict().get("name") or "password").lower(), match["secret"]
    if re.fullmatch(r"(?i)true|false|none", value):
        return False
    if re.search(
        r"pass|(api|client)[_-]?secret|(api|access|secret|private|license|auth)[_-]?(key|token)",
        name,
    ):
        return True
    if name.endswith("key"):
        return (
            len(value) >= 12 and bool(re.search(r"^sk-|\d.*\d.*\d.*\d", value)) and "/" not in value
        )
    return not re.fullmatch(r"[A-Za-z]{1,6}|[-\d.]{1,5}|[\[(][-\d., ]*[])]", value)


def _without_secret(match: re.Match[str]) -> str:
    if not _is_secret(match):
        return match[0]
    start, end = (place - match.start() for place in match.span("secret"))
    return match[0][:start] + HIDDEN + match[0][end:]
