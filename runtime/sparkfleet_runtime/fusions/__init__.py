"""FlagGems' fused RoPE, RMSNorm and add+RMSNorm, for Hugging Face Llama and Qwen3 models on ARM cores.

Every start of Python in the fusions' environment imports this package, so it imports torch only when used.
"""

from . import automatic, switch

__all__ = ["disable", "enable"]


def enable() -> dict[str, dict[str, str]]:
    """By architecture and fusion: "applied", "already on", or "unavailable: " and the reason."""
    automatic.uninstall()
    return {architecture: switch.turn_on(architecture) for architecture in switch.ARCHITECTURES}


def disable() -> None:
    """Gives each architecture its own functions back. Later imports switch nothing on."""
    automatic.uninstall()
    switch.turn_off()
