from sparkfleet.site.settings.fields import Section


class RemovalSettings(Section):
    """Removal"""
