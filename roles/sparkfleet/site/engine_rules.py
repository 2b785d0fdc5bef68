"""What a lab may add to a launch. The stack's and the inventory's flags and variables are judged together.

A message names flags and variables, and never their values, which may be secrets.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from ipaddress import ip_address

from pydantic import ValidationError

from sparkfleet.site import engine_flags, recipes
from sparkfleet.site.engine_flags import Flag
from sparkfleet.site.settings import PREFIX, Settings
from sparkfleet.site.settings.serving import ServingSettings
from sparkfleet.site.stack import Engine, Stack
from sparkfleet.site.wording import closest
from sparkfleet_runtime.wording import some

# These stand in for a setting that the inventory does not give.
STAND_INS = {
    "--host": "api_host",
    "--port": "api_port",
    "--master-port": "master_port",
    "--served-model-name": "served_name",
}
# The plan holds these to the number of hosts.
TENSOR, PIPELINE, NODES = "--tensor-parallel-size", "--pipeline-parallel-size", "--nnodes"
_SIZES = (TENSOR, PIPELINE, NODES)
# Every launch has these values.
_FIXED = {
    "--data-parallel-size": "1",
    "--prefill-context-parallel-size": "1",
    "--distributed-executor-backend": "mp",
}
_ONE_RANK = "sparkfleet itself starts one rank of one server on each host"
_ONE_SERVER = "a switch waits for the requests of one server"
_UNGUARDED = "that server would not ask for the API key"
_OWN_TLS = (
    f"a file on the nodes is neither checked nor renewed. Use {PREFIX}tls_certificate and {PREFIX}tls_key"
)
_REFUSED = {
    "--api-key": f"it would show in the process list. Use {PREFIX}api_key",
    "--hf-token": f"it would show in the process list. Use {PREFIX}hub_token",
    "--model": f"use {PREFIX}model",
    "--node-rank": f"each node gets its own. To choose them, use {PREFIX}rank",
    "--master-addr": "sparkfleet finds rank 0's address itself",
    "--headless": "sparkfleet gives it to all ranks but the first",
    "--config": "a file on the nodes is neither checked nor rolled back. Write its keys here, as flags",
    "--help": "vLLM would print its help and exit",
    "--disable-log-stats": "the watchdog tells a long request from a hang by those statistics",
    "--api-server-count": _ONE_SERVER,
    "--data-parallel-rank": _ONE_SERVER,
    "--data-parallel-start-rank": _ONE_SERVER,
    "--data-parallel-multi-port-external-lb": _ONE_SERVER,
    "--grpc": _UNGUARDED,
    "--grpc-port": _UNGUARDED,
    "--uds": "the watchdog asks over TCP",
    "--ssl-keyfile": _OWN_TLS,
    "--ssl-certfile": _OWN_TLS,
}
# Without TLS, vLLM passes these over.
_REFUSED_WITH_TLS = {
    "--ssl-cert-reqs": f"the watchdog has no client certificate. Give each client one of {PREFIX}api_keys",
    "--no-enable-ssl-refresh": "the engine would not take up a renewed certificate",
}
_GUARDED = {*STAND_INS, *_SIZES, *_FIXED, *_REFUSED}

_OWN_GUARD = f"the guard of the API reads it. Use {PREFIX}api_key"
_REFUSED_VARIABLES = {
    "VLLM_API_KEY": f"vLLM's own key leaves some routes open. Use {PREFIX}api_key",
    "VLLM_HOST_IP": "all ranks would take one node's address. sparkfleet gives each its own",
    "SPARKFLEET_BACKEND": f"use {PREFIX}backend",
    "SPARKFLEET_KEY_FILE": _OWN_GUARD,
    "SPARKFLEET_KEY_LIST": _OWN_GUARD,
    "SPARKFLEET_KEY_REQUIRED": _OWN_GUARD,
    "SPARKFLEET_DRAIN_FILE": "sparkfleet sets it itself",
}
# Each names an address that a rank listens on.
_NODE_ADDRESS = re.compile(r"HOST_IP|VLLM_LOOPBACK_IP|VLLM_\w+_SIDE_CHANNEL_HOST|RAY_\w*NODE_IP\w*")

_SHELL_VARIABLE = re.compile(r"\$(\w+|\{[^{}]*\}|\(.*\))")
_SHELL_OPERATOR = re.compile(r"&&?|\|\|?|;|[12&]?>\S*")
_ASSIGNMENT = re.compile(r"([A-Z][A-Z0-9_]{0,60})=.*", re.DOTALL)
_MOST_WORDS = 2000
_STOCK_PACKAGES = {"vllm", "exllamav3", "transformers"}


def stack_mistakes(stack: Stack) -> list[str]:
    """What a deploy refuses in the stack's [engine], in an inventory that gives no setting."""
    return settle(stack, Settings())[1]


def settle(stack: Stack, settings: Settings) -> tuple[Settings, list[str]]:
    """The settings with what flags say in their place, and all mistakes in flags and variables."""
    stack_args, own_args = f"{stack.engine_files}: engine.args", f"{PREFIX}engine_args"
    mistakes = []
    stand_ins = {}
    for place, words in ((stack_args, stack.engine.args), (own_args, settings.engine_args)):
        if len(words) > _MOST_WORDS:
            mistakes.append(f"{place}: has over {_MOST_WORDS:,} words. Take out what is not a flag of vLLM.")
            continue
        command = recipes.command(words)
        if place == own_args:
            mistakes += [f"{place}: {text}." for text in _command_mistakes(command, is_stock(stack))]
        else:
            mistakes += _blamed(stack, "engine.args", partial(_argument_mistakes, stock=is_stock(stack)))
        for flag in engine_flags.parse(command.args):
            if flag.name in STAND_INS and not _flag_mistake(flag, stock=False):
                stand_ins[flag.name] = (place, flag)
            if flag.name in _REFUSED_WITH_TLS and settings.tls_certificate:
                mistakes.append(f"{place}: take out {flag.name}: {_REFUSED_WITH_TLS[flag.name]}.")

    settled = settings
    for place, flag in stand_ins.values():
        try:
            settled = _adopt(settled, flag, may_open=place == own_args)
        except ValueError as error:
            mistakes.append(f"{place}: {error}.")
    reported = set(ServingSettings.conflicts(settings))
    mistakes += [text for text in ServingSettings.conflicts(settled) if text not in reported]

    mistakes += _blamed(stack, "engine.env", lambda engine: _variable_mistakes(engine.env))
    mistakes += [f"{PREFIX}engine_env: {text}." for text in _variable_mistakes(settings.engine_env)]
    return settled, list(dict.fromkeys(mistakes))


def is_stock(stack: Stack) -> bool:
    """Whether its vLLM has just the flags that we know. A fork, a patch or a plugin may add others."""
    source = stack.sources.get("vllm")
    if not source or source.distribution or source.version != engine_flags.known().version:
        return False
    required = {re.split(r"[^\w.-]", text)[0] for text in stack.requires}
    patched = any(patch.path for patch in stack.patches)
    return not patched and {*stack.sources, *required} <= _STOCK_PACKAGES


def _blamed(stack: Stack, key: str, mistakes_in: Callable[[Engine], Iterable[str]]) -> Iterator[str]:
    """Names each mistake with the file that brings it, which may be a base's."""
    for text in mistakes_in(stack.engine):
        giver = stack
        while giver.base and text in mistakes_in(giver.base.engine):
            giver = giver.base
        yield f"{giver.path}: {key}: {text}."


def _argument_mistakes(engine: Engine, stock: bool) -> Iterator[str]:
    return _command_mistakes(recipes.command(engine.args), stock)


def _command_mistakes(command: recipes.Command, stock: bool) -> Iterator[str]:
    assigned = [found[1] for found in map(_ASSIGNMENT.fullmatch, command.strays) if found]
    if assigned:
        yield f"move {some(assigned)} to {PREFIX}engine_env, and start with `vllm serve` or with a flag"
    elif command.strays:
        yield "starts with neither `vllm serve` nor a flag. Take out what comes before them"
    for flag in engine_flags.parse(command.args):
        if mistake := _flag_mistake(flag, stock):
            yield mistake


def _flag_mistake(flag: Flag, stock: bool) -> str | None:
    name, meanings = f"{flag.name:.60}", engine_flags.meanings(flag.name)
    # argparse would read -reasoning-parser as -r with a value.
    if (doubled := "-" + flag.words[0].partition("=")[0]) in engine_flags.known().counts:
        return f"{doubled} needs two dashes"
    if flag.name in _REFUSED:
        return f"take out {name}: {_REFUSED[flag.name]}"
    # An abbreviation that is in doubt here may have just one meaning in another vLLM.
    if len(meanings) > 1 and (stock or _GUARDED.intersection(meanings)):
        return f"{name} may mean {some(meanings)}. Write it in full"
    if engine_flags.secret_values(flag.words):
        return f"take out {name}: the secret in it would show in the process list. Use {PREFIX}engine_env"
    if stock and not meanings:
        return _unknown(name)
    if re.search(r"^[^=]*\s", flag.words[0]):
        return f"{name} and its value are one item. Make two items of them, or join them with ="
    if any(map(_SHELL_VARIABLE.fullmatch, flag.values)):
        return f"{name} is given a shell variable, and no shell reads these flags. Write its value"
    if any(map(_SHELL_OPERATOR.fullmatch, flag.words[1:])):
        return f"after {name} comes more of a shell's command, and no shell reads these flags. Take that out"
    if flag.name in _FIXED and (flag.key or flag.values) and flag.values != [_FIXED[flag.name]]:
        return f"{name} can only be {_FIXED[flag.name]}: {_ONE_RANK}. Take it out"
    if flag.name in _SIZES and flag.value is not None and not re.fullmatch("[1-9][0-9]{0,3}", flag.value):
        return f"{name} takes a whole number from 1 on. Take it out, and it follows from the hosts"
    if stock or flag.name in _GUARDED:
        return _wrong_count(flag)
    return None


def _unknown(name: str) -> str:
    known = engine_flags.known()
    meant = closest(name, known.names, cutoff=0.8)
    hint = f"Did you mean {meant}? If not, take it out" if meant else "Take it out"
    return f"vLLM {known.version} has no flag {name}. {hint}"


def _wrong_count(flag: Flag) -> str | None:
    count, given = engine_flags.known().counts[flag.name], len(flag.values)
    if flag.key is not None and flag.name in _GUARDED:
        return f"{flag.name} has no keys. Give it a plain value"
    if count == "0" and given:
        return f"{flag.name} takes no value. Take out what follows it"
    if count in ("1", "+") and not given:
        return f"{flag.name} needs a value"
    if count in ("1", "?") and given > 1:
        return f"{flag.name} takes one value, and is given {given}. Put one that holds blanks in quotes"
    return None


def _adopt(settings: Settings, flag: Flag, may_open: bool) -> Settings:
    """Raises a `ValueError` unless the flag agrees with its setting, or can take its place."""
    name = STAND_INS[flag.name]
    try:
        # A model may be served under several names.
        values = [getattr(Settings.model_validate({name: value}), name) for value in flag.values]
    except ValidationError:
        raise ValueError(
            f"{flag.name} has a value that {PREFIX}{name} cannot take. {_expected(name)}"
        ) from None
    # A stack is shared between labs and clusters, so it does not decide who can reach one.
    if name == "api_host" and not may_open and not ip_address(values[0]).is_loopback:
        raise ValueError(
            f"take out --host: a stack may not open the API to the network. Use {PREFIX}api_host"
        )
    if name not in settings.model_fields_set:
        return settings.model_copy(update={name: values[0]})
    if getattr(settings, name) not in values:
        raise ValueError(f"{flag.name} and {PREFIX}{name} differ. Take out one of them")
    return settings


def _expected(setting: str) -> str:
    if setting.endswith("_port"):
        return "Give a port from 1024 to 65535"
    return "Give an IP address" if setting == "api_host" else "Give a name on one line"


def _variable_mistakes(variables: Mapping[str, str]) -> Iterator[str]:
    for name, value in variables.items():
        if name in _REFUSED_VARIABLES:
            yield f"take out {name}: {_REFUSED_VARIABLES[name]}"
        elif name == "VLLM_USE_RUST_FRONTEND" and value != "0":
            yield f"take out {name}: {_UNGUARDED}"
        elif _NODE_ADDRESS.fullmatch(name) and not _suits_every_node(value):
            yield f"take out {name}: all ranks would take one node's address"


def _suits_every_node(host: str) -> bool:
    return host in ("localhost", "0.0.0.0", "::", "::1") or host.startswith("127.")
