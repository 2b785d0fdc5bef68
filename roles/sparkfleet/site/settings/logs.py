from sparkfleet.site.settings.fields import Section


class LogSettings(Section):
    """Logs"""
