"""Finds the secrets in variables, flags and URLs, and takes secrets out of text."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from urllib.parse import quote, unquote

MASK = "****"
# A shorter secret would match all over ordinary text, and so give itself away.
SHORTEST = 6
# So would these passwords, which people do choose: "****-smi" hides nothing.
_EVERYWHERE = ("nvidia", "ubuntu", "sparkfleet")

_SECRET_WORD = re.compile(
    r"[a-z]*(secret|password|passwd|passphrase|credential|token)s?"
    r"|(api|access|secret|private|auth|license)?keys?"
    r"|pass|pwd|pw|pat|creds?|auth|authorization|bearer|cookies?|headers|signature|sig"
)
_AMOUNT = re.compile(r"-?\d{1,7}(\.\d+)?[kmg]?|true|false|on|off|yes|no|", re.IGNORECASE)
_URL = re.compile(r"\b[A-Za-z][A-Za-z0-9+.-]{0,30}://\S+")
_CLOSERS = "\"'`)]}>,.;:"
# Before a slash, a colon or an @ tells a login from a revision, as in https://host/repository@main.
_LOGIN = re.compile(r"://(?P<login>[^/:@]*[:@].*(?=@)|[^/]*(?=@))")
_QUERY_VALUE = re.compile(r"(?<=[?&])(?P<name>[\w.%\[\]-]+=)?(?P<value>[^&]+)")


def is_secret(name: str, value: str) -> bool:
    """Whether the name of a variable or a flag says that its value is a secret."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    words = re.findall(r"[a-z]+", parted.lower())
    for place, word in enumerate(words, start=1):
        if not _SECRET_WORD.fullmatch(word):
            continue
        # An engine counts tokens: MAX_NUM_BATCHED_TOKENS, PREFILL_TOKEN_THRESHOLD.
        counts_tokens = word == "tokens" or (word == "token" and place < len(words))
        if not (counts_tokens and is_amount(value)):
            return True
    return False


def is_amount(value: str) -> bool:
    """Whether the value is a small number or a word such as "on", and so no secret."""
    return bool(_AMOUNT.fullmatch(value))


def has_login(url: str) -> bool:
    return bool(_LOGIN.search(url))


def in_urls(text: str) -> list[str]:
    """The logins and queries of the URLs in a text, and the parts of their paths that look like tokens."""
    found = []
    for match in _URL.finditer(text):
        url = match[0].rstrip(_CLOSERS)
        scheme, _, rest = url.partition("://")
        if login := _LOGIN.search(url):
            found.append(login["login"])
            password = login["login"].partition(":")[2]
            found.append(password)
            # A program that misreads such a login quotes a piece of it.
            found.extend(re.split(r"[/@#?]", password or login["login"]))
            rest = url[login.end() + 1 :]
        path, mark, query = rest.partition("?")
        if scheme.lower() not in ("file", "hf"):  # Their paths are only names.
            found.extend(part for part in path.split("/")[1:] if _looks_random(part))
        for pair in _QUERY_VALUE.finditer(mark + query):
            if len(pair["value"]) >= SHORTEST:
                found.append(pair["value"])
    return [secret for secret in found if secret]


def in_variables(variables: Mapping[str, str]) -> list[str]:
    found = []
    for name, value in variables.items():
        if is_secret(name, value):
            found.append(value)
        found.extend(in_urls(value))
    return found


def in_arguments(words: Sequence[str]) -> list[str]:
    """The values of flags such as --api-key and of such keys in JSON values, and what URLs carry."""
    found = []
    flag = ""
    for word in words:
        value = word
        if word.startswith("--"):
            flag, value = re.split(r"[=\s]|$", word, maxsplit=1)
        # vLLM takes any prefix of a flag that no other flag shares.
        shortened = flag.replace("_", "-").startswith(("--api-k", "--hf-t"))
        if value and (shortened or is_secret(flag, value)):
            found.append(value)
        for key, text in re.findall(r'"([\w-]+)"\s*:\s*"([^"]+)"', value):
            if is_secret(key, text):
                found.append(text)
        found.extend(in_urls(value))
    return found


def without(text: str, secrets: Iterable[str]) -> str:
    """The text without these secrets, also where JSON, Python, a shell or a URL has escaped them."""
    spellings: set[str] = set()
    for secret in secrets:
        if len(secret) >= SHORTEST and secret not in _EVERYWHERE:
            spellings.update(_spellings(secret))
    for spelling in sorted(spellings, key=len, reverse=True):
        text = text.replace(spelling, MASK)
    return text


def masked(text: str, secrets: Iterable[str] = ()) -> str:
    """The text without these secrets, and without the login and the query's values of any URL in it."""
    return _URL.sub(_bare_url, without(text, secrets))


def masked_url(url: str) -> str:
    """A URL that the operator gave, which may hold a token in its path too."""
    return without(masked(url), in_urls(url))


def _bare_url(match: re.Match[str]) -> str:
    url = match[0].rstrip(_CLOSERS)
    closers = match[0][len(url) :]
    url = _LOGIN.sub(f"://{MASK}", url, count=1)
    path, mark, query = url.partition("?")
    query = _QUERY_VALUE.sub(lambda pair: (pair["name"] or "") + MASK, mark + query)
    return path + query + closers


def _looks_random(part: str) -> bool:
    """Names of files and projects break into short words, and tokens do not."""
    for run in re.findall(r"[A-Za-z0-9]{10,}", part):
        mixed_case = len(re.findall(r"[a-z][A-Z]", run)) > 2
        if mixed_case or len(run) >= 20 or len(re.findall(r"\d+", run)) > 1:
            return True
    return bool(re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4,12}){4}", part))


@lru_cache(maxsize=4096)  # logs.py asks for each line of a private key, with each line that it reads.
def _spellings(secret: str) -> frozenset[str]:
    found = {
        secret,
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        repr(secret)[1:-1],
        secret.replace("'", "'\"'\"'"),
        quote(secret, safe="", errors="replace"),
        unquote(secret),
    }
    return frozenset(spelling for spelling in found if len(spelling) >= SHORTEST)
