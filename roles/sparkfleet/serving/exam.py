"""Which known answers a launch must give, and what the deploy says of them."""

from collections.abc import Collection, Iterator, Sequence

from sparkfleet.cluster.cluster import Cluster
from sparkfleet.models import sizes
from sparkfleet.remote.node import Node
from sparkfleet.site.engine_flags import is_on, last_value
from sparkfleet_runtime.node.serving.exam import subject
from sparkfleet_runtime.node.serving.exam.sitting import ANSWERS, NEEDLE, TOOL_CALL
from sparkfleet_runtime.node.serving.exam.subject import Subject, Template
from sparkfleet_runtime.node.state import Chat, Deployment, Exam, Launch, Part, Way

TITLES = {ANSWERS: "known answers", NEEDLE: "a needle beyond 2,048 tokens", TOOL_CALL: "a tool call"}

# Below any of these lie toys, and models that were cut short for a test. GPT-2 is above them all.
_LEAST_BYTES = 200 * 10**6
_LEAST_LAYERS = 10
_LEAST_VOCABULARY = 8000
# A billion weights in 16 bits. Smaller models may be sound, and still ignore a tool.
_CAPABLE_BYTES = 2 * 10**9
_FAR = 4096  # tokens; a window of this size reaches from the question to the needle

_TOOLS = "--enable-auto-tool-choice"
_ANSWER_TOKENS = 64
_REASONING_TOKENS = 1024


def template_of(head: Node, launch: Launch) -> Template | None:
    own = last_value(launch["args"], "--chat-template")
    template = head.call(subject.template, launch["artifact"], own)
    if template and last_value(launch["args"], "--reasoning-parser"):
        template["reasons"] = True
    return template


def chat_fields(template: Template | None) -> Chat:
    """At its default effort, GLM reasons for thousands of tokens before it says anything."""
    chat = Chat(max_tokens=_ANSWER_TOKENS)
    if template and template["reasons"]:
        chat["max_tokens"] = _REASONING_TOKENS
    if template and template["takes_effort"]:
        chat["reasoning_effort"] = "low"
    return chat


def for_trial(cluster: Cluster, head: Node, launch: Launch, old: Deployment | None) -> Exam:
    model = head.call(subject.describe, launch["artifact"])
    skipped = {name for member in cluster.members.values() for name in member.skip_checks}
    return compose(model, template_of(head, launch), launch, old, skipped)


def compose(
    model: Subject,
    template: Template | None,
    launch: Launch,
    old: Deployment | None,
    skipped: Collection[str],
) -> Exam:
    """A model must pass what any of its size can, and what it passed in the launch before."""
    passed = _passed_before(old, launch)
    parts = []
    for name in TITLES:
        if reason := _why_unasked(name, model, template, launch, skipped):
            parts.append(Part(name=name, ways=[], excuse=reason))
            continue
        ways = _ways(name, model, template, launch, passed.get(name))
        excuse = "" if name in passed else _excuse(name, model, template)
        parts.append(Part(name=name, ways=ways, excuse=excuse))
    return Exam(chat=chat_fields(template), parts=parts)


def waived(exam: Exam) -> Exam:
    """A rollback is the way out of trouble, so it only tells what it finds."""
    parts: list[Part] = []
    for part in exam["parts"]:
        parts.append(part | {"excuse": part["excuse"] or "the model failed it, and a rollback goes on"})
    return Exam(chat=exam["chat"], parts=parts)


def as_before(exam: Exam, proved: Deployment) -> Exam:
    """A restart holds a launch to what it has passed, whatever the inventory has asked for since."""
    findings = {finding["name"]: finding for finding in proved.get("findings", [])}
    parts: list[Part] = []
    for part in exam["parts"]:
        before = findings.get(part["name"])
        if not before:
            parts.append(part | {"excuse": part["excuse"] or "the launch was never held to it"})
        elif before["passed"]:
            parts.append(part)
        else:
            parts.append(Part(name=part["name"], ways=[], excuse=before["detail"]))
    return Exam(chat=exam["chat"], parts=parts)


def summary(proved: Deployment) -> str:
    """What was and was not proved. Empty for a launch from before there were known answers."""
    findings = proved.get("findings", [])
    passes = []
    reasons: dict[str, list[str]] = {}
    for finding in findings:
        title = TITLES.get(finding["name"], finding["name"])
        if finding["passed"] == "text":
            passes.append(f"{title} ({finding['detail']}, as plain text)")
        elif finding["passed"]:
            passes.append(f"{title} ({finding['detail']})")
        else:
            reasons.setdefault(finding["detail"], []).append(title)
    lines = [f"Proved: {'; '.join(passes)}."] if passes else []
    for reason, titles in reasons.items():
        lines.append(f"Not proved, since {reason}: {'; '.join(titles)}.")
    return "\n".join(lines)


def remedy(reason: str, lacking: Sequence[str]) -> Iterator[str]:
    """For a trial that failed with this reason. `lacking` are the model's patches that the stack lacks."""
    for name in TITLES:
        if reason.endswith(f"[check: {name}]"):
            if lacking:
                yield f"On a GB10, this model may answer wrongly until the stack has {', '.join(lacking)}."
            if name == TOOL_CALL:
                yield "Check that --tool-call-parser and the chat template are those of this model."
            yield f"If the model cannot pass this on any machine, add {name} to sparkfleet_skip_checks."


def _passed_before(old: Deployment | None, launch: Launch) -> dict[str, Way]:
    if not old or old["artifact"] != launch["artifact"]:
        return {}
    return {finding["name"]: finding["passed"] for finding in old.get("findings", []) if finding["passed"]}


def _why_unasked(
    name: str, model: Subject, template: Template | None, launch: Launch, skipped: Collection[str]
) -> str | None:
    if _is_tiny(model):
        return "the model is too small to know the answers"
    if last_value(launch["args"], "--load-format") == "dummy":
        return "the model's weights are random"
    if name == TOOL_CALL and not (template and is_on(launch["args"], _TOOLS)):
        return "the launch offers no tools"
    if name in skipped:
        return "sparkfleet_skip_checks says so"
    return None


def _excuse(name: str, model: Subject, template: Template | None) -> str:
    # It is asked all the same, since some conversions fold a trained model's norms into its matrices.
    if model["is_untrained"]:
        return "the model's weights look untrained"
    if not template:
        return "a model with no chat template need not pass it"
    is_small = model["weight_bytes"] < _CAPABLE_BYTES
    if is_small and name == TOOL_CALL:
        return "a model under 2 GB need not pass it"
    if is_small and name == NEEDLE and not _attends_far(model):
        return "a model under 2 GB without full attention need not pass it"
    return ""


def _attends_far(model: Subject) -> bool:
    window = sizes.size(model["config"], ("sliding_window", "window_size"))
    return bool(sizes.size(model["config"], sizes.HEADS)) and (not window or window >= _FAR)


def _ways(
    name: str, model: Subject, template: Template | None, launch: Launch, passed: Way | None
) -> list[Way]:
    """A base model or a classifier may have a chat template and not chat. It can still continue a text."""
    if not template:
        return ["text"]
    is_for_chats = is_on(launch["args"], _TOOLS) or last_value(launch["args"], "--reasoning-parser")
    must_chat = {
        ANSWERS: is_for_chats or passed == "chat",
        NEEDLE: is_for_chats and model["weight_bytes"] >= _CAPABLE_BYTES,
        TOOL_CALL: True,
    }
    return ["chat"] if must_chat[name] else ["chat", "text"]


def _is_tiny(model: Subject) -> bool:
    layers = sizes.size(model["config"], sizes.LAYERS) or _LEAST_LAYERS
    vocabulary = sizes.size(model["config"], ("vocab_size",)) or _LEAST_VOCABULARY
    return model["weight_bytes"] < _LEAST_BYTES or layers < _LEAST_LAYERS or vocabulary < _LEAST_VOCABULARY
