"""What can be said of a lab's own flags only once the model is known."""

from collections.abc import Iterator, Sequence

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.cluster.launch import own_arguments, own_commands
from sparkfleet.models import Model
from sparkfleet.release.plan import Item, Note, Problem
from sparkfleet.site import engine_flags
from sparkfleet.site.settings.model import HUB
from sparkfleet_runtime.plugin.launch import ARGUMENTS


def against_model(cluster: Cluster, model: Model) -> Iterator[Item]:
    served = cluster.settings.model
    if not served:
        return
    for command in own_commands(cluster):
        if command.model and not _is_the_same(command.model, served):
            yield Note(
                f"The engine's arguments name the model {command.model}, and that is left out: "
                f"{cluster.name} serves sparkfleet_model, which is {served}."
            )
    if model.exl3 and not model.assumed:
        for name, reason in _not_for_exl3(own_arguments(cluster)).items():
            message = f"Take {name} out of sparkfleet_engine_args or {cluster.stack.engine_files}: {reason}."
            yield Problem(None, None, message)


def _is_the_same(named: str, served: str) -> bool:
    """A recipe names a repository, whose weights then lie in a Hugging Face cache."""
    cache_folder = f"models--{named.replace('/', '--')}"
    return named in (served, served.removeprefix(HUB)) or cache_folder in served.split("/")


def _not_for_exl3(args: Sequence[str]) -> dict[str, str]:
    """The plugin refuses these too, but only once the ranks that served have stopped."""
    reasons = {}
    ours = {flag.name: flag.words for flag in engine_flags.parse(ARGUMENTS)}
    for flag in engine_flags.parse(args):
        # In any other spelling, 8 bits would not replace the name of the quantization.
        if flag.name in ours and flag.words[1:] != ours[flag.name][1:]:
            reasons[flag.name] = (
                "sparkfleet loads EXL3 experts with its own plugin, and sets that flag itself"
            )
        elif flag.name == "--quantization-config":
            reasons[flag.name] = "beside EXL3 experts, sparkfleet_dense_bits says what is quantised"
    if engine_flags.is_on(args, "--enable-expert-parallel"):
        reasons["--enable-expert-parallel"] = "each rank holds a slice of every EXL3 expert"
    return reasons
