"""Removal of credentials from text that may contain URLs."""

import re
from urllib.parse import unquote

_PLACEHOLDER = "***"
_URL = re.compile(r"(?<![a-z0-9+])[a-z0-9+]++://[^\s\"<>]+", re.IGNORECASE)
# `user:password@` or `token@`. An unescaped password may contain `/` or `@`, but `host:8080/a@b` has none.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:?\[]*:(?!\d+/)[^@]*(?:@[^/@]*(?=@))*|[^/?]+)(?=@)")
# Outside HTTP, a `?` that starts no parameter is a glob wildcard. Final punctuation belongs to the sentence.
_QUERY = re.compile(r"(?:https?://[^?]*\?|\?(?=[^/?]*=))(.*[^.,;:')\]])", re.IGNORECASE)


def redact_secrets(text: str, url: str = "") -> str:
    """`text` with the user information and query string of each URL replaced by `***`.

    The secrets of `url` are also replaced where they appear alone, as in an error about a bucket name.
    """
    secrets = [match[1] for match in _QUERY.finditer(url)]
    for user_info in _USER_INFO.findall(url):
        secrets += [user_info, *user_info.split(":", 1)[-1].split("/")]
    text = _URL.sub(_redact_url, text)
    for secret in filter(None, [*secrets, *map(unquote, secrets)]):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", _PLACEHOLDER, text)
    return text


def _redact_url(match: re.Match[str]) -> str:
    url = _USER_INFO.sub(_PLACEHOLDER, match[0])
    query = _QUERY.search(url)
    return url[: query.start(1)] + _PLACEHOLDER + url[query.end() :] if query else url
