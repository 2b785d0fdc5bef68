"""Takes secrets, names, identifying numbers and addresses out of text.

A report holds only what was chosen for it. This is for the part of that which is free text.
"""

import re
from collections import Counter
from functools import cache

from sparkfleet.report.addresses import Addresses
from sparkfleet.site import engine_flags, secrets
from sparkfleet.site.check_names import CHECK_NAMES
from sparkfleet.site.settings import Settings
from sparkfleet_runtime.node import masking
from sparkfleet_runtime.node.masking import MASK

# Names that say nothing of anybody, and that logs are full of.
_COMMON = """
    admin ai build cluster cpu cuda debian default dev dgx error flash gb10 glm gpu guest gx10 head home host
    info lab linux llm local localhost main master mellanox name nccl network node nvidia opt python rank
    release root sandbox server service spark sparkfleet sparks system systemd test torch ubuntu user vllm
    watch worker auto none pair ring switch triangle
"""
_PUBLIC_URL = re.compile(
    r"https://(github\.com/(vllm-project|NVIDIA|pytorch|flashinfer-ai|triton-lang|turboderp-org)/"
    r"|docs\.vllm\.ai/|(docs\.)?pytorch\.org/|(docs|developer\.download)\.nvidia\.com/)[\w./#-]*"
)
_URL = re.compile(r"\b(?P<scheme>[a-z][a-z0-9+]{0,15})://(?P<rest>[^\s\"'<>]*[^\s\"'<>.,;:)\]}])", re.I)
_PLACE = re.compile(r"(?P<host>\[[^]]*]?|[^:/?#]*)(?P<port>:\d+)?(?P<path>.*)")
_API_PATH = re.compile(r"(/v1/[a-z/]+|/health|/metrics|/report|/)?")
# Endings that are also those of files, such as .py, .so and .sh, are left out.
_DOMAINS = (
    "ai|app|arpa|at|au|be|biz|br|ca|ch|cloud|cn|co|com|corp|cz|de|dev|dk|edu|es|eu|example|fi|fr|gov|hk|home"
    "|ie|il|internal|intranet|io|it|jp|kr|lan|local|localdomain|me|mx|net|nl|no|nz|org|ru|se|sg|tech|tw|ua|uk"
    "|us|xyz|za"
)
_DNS_NAME = re.compile(
    rf"(?<![\w.-])(?!(?:self|torch|vllm|threading|netplan)\.)(?:[a-z0-9-]{{1,63}}\.){{1,8}}(?:{_DOMAINS})"
    r"(?![\w(-]|\.\w)",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<![\w.+-])(?P<user>[\w.+-]{1,64})@(?![\w.-]*\.service)(?P<host>[\w.-]*\w)")
_HOME = re.compile(r"(?:(?<=/home/)|(?<=/Users/)|(?<=/media/))[^/\s\"':,;)\]]*[^/\s\"':,;)\].]")
_AFTER_USER = re.compile(r"\b(?:user(?:name)?|login|logname|acct)(?:[\"']?[=:] ?| )[\"']?([\w.-]*\w)", re.I)
_NUMBER = re.compile(
    r"(?<![0-9a-z])(?:[0-9a-f]{8}(?:(?:-|\\x2d)[0-9a-f]{4}){3}(?:-|\\x2d)[0-9a-f]{12}|[0-9a-f]{32})(?![0-9a-z])",
    re.IGNORECASE,
)
_AFTER_SERIAL = re.compile(r"(\b(?:\w*serial[ _]?(?:number|no)|S/N|\w*guid)\"?[:= ]+\"?)([\w:-]{4,})", re.I)
_KEY_MATERIAL = re.compile(
    r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|nvapi-|glpat-|xox[bp]-|AKIA|eyJ|AAAA[BCE])[\w+/=.-]{16,}"
    r"|(?<=SHA256:)[\w+/]{43}|(?<=Bearer )[^\s\"']+|(?<=Basic )[\w+/]{12,}=*"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{2,60})(?P<sign>=|["']: ?\[?|: )(?P<value>"[^"]*"|'[^']*'|[^\s,;"')\]}]+)"""
)
_SURELY_SECRET = re.compile(r"passw|passphrase|secret|psk|api.?key|(hf|hub|auth|access).token$", re.I)


class Scrubber:
    """Tell it all that is private first, and then give it texts. A name gets the same stand-in in each."""

    def __init__(self) -> None:
        self.addresses = Addresses()
        self._secrets: set[str] = set()
        self._stand_ins: dict[str, str] = {}  # by name, in lower case
        self._met: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._users: set[str] = set()
        self._names: re.Pattern[str] | None = None

    def hide(self, *values: str) -> None:
        for value in values:
            self._secrets.update([value, *map(str.strip, value.splitlines()), *masking.in_urls(value)])

    def add_user(self, name: str) -> None:
        if name not in ("", "root", "sparkfleet"):
            self._users.add(name)
            self.add_name("user", name)

    def add_name(self, kind: str, name: str, same_as: str | None = None) -> str:
        """Returns the stand-in, such as "user-2"."""
        if name.lower() not in self._stand_ins:
            self._stand_ins[name.lower()] = same_as or self.new_stand_in(kind)
            self._names = None
        return self._stand_ins[name.lower()]

    def add_host(self, name: str, stand_in: str | None = None) -> None:
        if re.fullmatch(r"[\d.]*|[0-9a-f]*:[0-9a-f:]+", name):
            self.addresses.known.add(name)
            return
        stand_in = self.add_name("name", name, stand_in)
        self.add_name("name", name.partition(".")[0], stand_in)

    def new_stand_in(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}-{self._counts[kind]}"

    def text(self, text: str) -> str:
        text = masking.without(secrets.without_known(text), self._secrets)
        text = _KEY_MATERIAL.sub(MASK, text)
        text = _without_assigned_secrets(text)
        pieces = []
        position = 0
        for url in _URL.finditer(text):
            pieces += [self._plain(text[position : url.start()]), self._url(url)]
            position = url.end()
        return "".join([*pieces, self._plain(text[position:])])

    def _url(self, url: re.Match[str]) -> str:
        if public := _PUBLIC_URL.match(url[0]):
            return public[0]
        scheme = url["scheme"]
        if scheme in ("file", "ipc"):
            return f"{scheme}://{self._plain(url['rest'])}"
        place = _PLACE.match(url["rest"].rpartition("@")[2])
        assert place
        host = place["host"]
        if re.fullmatch(r"[\d.]*|\[.*|localhost|\*+", host):
            host = self.addresses.replace(host)
        else:
            host = self._stand_in("name", host)
        path = place["path"] if _API_PATH.fullmatch(place["path"]) else "/..."
        return f"{scheme}://{host}{place['port'] or ''}{path}"

    def _plain(self, text: str) -> str:
        """Text without URLs."""
        text = _AFTER_SERIAL.sub(lambda found: found[1] + self._stand_in("id", found[2]), text)
        text = _NUMBER.sub(lambda found: self._stand_in("id", found[0]), text)
        text = self.addresses.replace(text)
        # Each of these sees the text as it was, so that none takes another's stand-in for a name.
        spans = [*self._logins(text), *self._users_in_context(text), *self._hosts(text), *self._known(text)]
        pieces = []
        position = 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start >= position:
                pieces += [text[position:start], self._stand_in(kind, text[start:end])]
            position = max(position, end)
        return "".join([*pieces, text[position:]])

    def _logins(self, text: str) -> list[tuple[int, int, str]]:
        spans = []
        for login in _LOGIN.finditer(text):
            spans.append((*login.span("user"), "user"))
            if not re.fullmatch(r"[\d.]+", login["host"]):
                spans.append((*login.span("host"), "name"))
        return spans

    def _users_in_context(self, text: str) -> list[tuple[int, int, str]]:
        """Here even a common word is a user's name."""
        spans = [(*home.span(), "user") for home in _HOME.finditer(text)]
        for found in _AFTER_USER.finditer(text):
            if found[1] in self._users:
                spans.append((*found.span(1), "user"))
        return spans

    def _hosts(self, text: str) -> list[tuple[int, int, str]]:
        return [(*name.span(), "name") for name in _DNS_NAME.finditer(text)]

    def _known(self, text: str) -> list[tuple[int, int, str]]:
        if self._names is None:
            names = sorted(filter(_is_telling, self._stand_ins), key=len, reverse=True)
            choices = "|".join(map(re.escape, names)) or "(?!)"
            self._names = re.compile(rf"(?<![a-z0-9])(?:{choices})(?![a-z0-9])", re.IGNORECASE)
        return [(*name.span(), "name") for name in self._names.finditer(text)]

    def _stand_in(self, kind: str, name: str) -> str:
        """A name that is met in a text is not searched for in others: it may be any word."""
        key = name.lower()
        if key in self._stand_ins:
            return self._stand_ins[key]
        if key not in self._met:
            self._met[key] = self.new_stand_in(kind)
        return self._met[key]


def _without_assigned_secrets(text: str) -> str:
    position = 0
    while found := _ASSIGNMENT.search(text, position):
        # A value may hold an assignment itself, as in Environment=TOKEN=x.
        position = found.start("value")
        if _assigns_a_secret(found["name"], found["sign"], found["value"].strip("\"'")):
            text = text[:position] + MASK + text[found.end() :]
    return text


def _assigns_a_secret(name: str, sign: str, value: str) -> bool:
    if name.isupper() and sign != ": ":
        return masking.is_secret(name, value)
    # Prose and vLLM's configuration are full of keys and tokens that are no secrets.
    return bool(_SURELY_SECRET.search(name)) and value not in ("None", "True", "False")


def _is_telling(name: str) -> bool:
    """To replace a common word everywhere would garble the report, and so give the name away."""
    shortest = masking.SHORTEST if name.isdigit() else 2
    return len(name) >= shortest and name not in _common_words()


@cache
def _common_words() -> frozenset[str]:
    ours = " ".join([_COMMON, *CHECK_NAMES, *Settings.model_fields, *engine_flags.known().counts])
    return frozenset(re.findall(r"[a-z0-9]+", ours))
