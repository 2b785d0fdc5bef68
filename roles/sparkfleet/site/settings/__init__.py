"""One host's settings. An inventory names each as `sparkfleet_<field>`."""

from sparkfleet.site.settings.build import BuildSettings
from sparkfleet.site.settings.core import CoreSettings
from sparkfleet.site.settings.fusions import FusionSettings
from sparkfleet.site.settings.hardware import HardwareSettings
from sparkfleet.site.settings.model import ModelSettings
from sparkfleet.site.settings.serving import ServingSettings
from sparkfleet.site.settings.speed import SpeedSettings
from sparkfleet.site.wording import PREFIX

__all__ = ["PREFIX", "Settings"]


class Settings(
    CoreSettings,
    ModelSettings,
    ServingSettings,
    SpeedSettings,
    BuildSettings,
    HardwareSettings,
    FusionSettings,
):
    """Every section. docs/settings.md lists them in this order."""
