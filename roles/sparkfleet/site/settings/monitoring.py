from sparkfleet.site.settings.fields import Section


class MonitoringSettings(Section):
    """Metrics and notices"""
