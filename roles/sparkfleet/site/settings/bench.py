from sparkfleet.site.settings.fields import Section


class BenchSettings(Section):
    """The benchmark"""
