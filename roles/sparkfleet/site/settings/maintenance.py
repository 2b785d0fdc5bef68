from sparkfleet.site.settings.fields import Section


class MaintenanceSettings(Section):
    """Maintenance"""

    maintain_driver: bool = True
    """Whether `maintain.py` updates the GPU's driver and NVIDIA's kernel, which move together."""

    maintain_firmware: bool = True
    """Whether `maintain.py` updates the firmware that fwupd offers."""
