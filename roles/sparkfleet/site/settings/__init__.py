"""One host's settings. An inventory names each as `sparkfleet_<field>`."""

from sparkfleet.site.settings.bench import BenchSettings
from sparkfleet.site.settings.build import BuildSettings
from sparkfleet.site.settings.core import CoreSettings
from sparkfleet.site.settings.fusions import FusionSettings
from sparkfleet.site.settings.hardware import HardwareSettings
from sparkfleet.site.settings.logs import LogSettings
from sparkfleet.site.settings.maintenance import MaintenanceSettings
from sparkfleet.site.settings.model import ModelSettings
from sparkfleet.site.settings.monitoring import MonitoringSettings
from sparkfleet.site.settings.removal import RemovalSettings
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
    MonitoringSettings,
    LogSettings,
    BenchSettings,
    MaintenanceSettings,
    RemovalSettings,
):
    """Every section. docs/settings.md lists them in this order."""
