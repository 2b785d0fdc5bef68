from sparkfleet.site.settings.fields import Section


class MaintenanceSettings(Section):
    """Maintenance"""
