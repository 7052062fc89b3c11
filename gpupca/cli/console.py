"""Results go to standard output, as text or as one JSON object. Everything else goes to standard error."""

from __future__ import annotations

import json
import math
import re
import sys
from typing import Any, NamedTuple, TextIO

from gpupca.util.urls import redact_secrets

# From the Python keywords in the library's messages to the command's options.
_KEYWORD_PATTERNS = {
    r"\b(missing|device|solver|memory|features|preprocess|mask|metric)=[\"']([^\"']*)[\"']": r"--\1 \2",
    r"\bn_components='?([\w.]+)'?": r"-k \1",
    r"\bn_feature_axes=": "--n-feature-axes ",
    r"\bn_feature_axes\b": "--n-feature-axes",
    r"\bfeature_weight\b": "--feature-weight",
    'set the option missing to "drop" or "mean"': "pass --missing drop or --missing mean",
    r"^(sep|decimal|encoding) describes": r"--\1 describes",
    r"^(skip|na)_(rows|values) describes": r"--\1-\2 describes",
    r"\bscale=True": "--scale",
    r"\braise memory\b": "raise --memory",
    r"\bmust be between 0 and\b": "must be between 1 and",
    r"call fit on an array, files or a list of blocks, which can be read more than once": "run gpupca fit",
}
_CONTROL_CHARACTER = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"


def replace_keywords(message: str) -> str:
    for pattern, option in _KEYWORD_PATTERNS.items():
        message = re.sub(pattern, option, message)
    return message


class Console(NamedTuple):
    """No credential in a URL reaches either stream."""

    json: bool
    quiet: bool

    def print_result(self, fields: dict[str, Any], text: str) -> None:
        if self.json:
            print(json.dumps(_sanitize_json(fields)))
        elif not self.quiet:
            _print_text(text, sys.stdout)

    def print_notices(self, *notices: str) -> None:
        for notice in () if self.quiet else notices:
            _print_text(notice, sys.stderr)

    def print_error(self, message: str) -> None:
        _print_text(f"gpupca: error: {message}", sys.stderr)


def _print_text(text: str, stream: TextIO) -> None:
    """Names from files may hold control characters, or characters outside the stream's encoding."""
    encoding = stream.encoding or "utf-8"
    text = re.sub(_CONTROL_CHARACTER, lambda match: ascii(match[0])[1:-1], redact_secrets(text))
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _sanitize_json(value: Any) -> Any:
    """Remove credentials, and replace infinity, which a variance can be and JSON lacks, by null."""
    match value:
        case dict():
            return {key: _sanitize_json(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_sanitize_json, value))
        case str() if "://" in value:
            return redact_secrets(value)
        case float() if not math.isfinite(value):
            return None
    return value
