"""All that an owner could find on a host, as lines that can be compared."""

_FILES = "find /etc /opt /usr/local /boot /home /srv -xdev"
_SCRIPT = f"""
    {_FILES} -printf '%p %y %m %u:%g %l\\n'
    {_FILES} -type f ! -name '*-' -exec sha256sum {{}} +
    find /run /var /tmp /dev/shm -iname '*sparkfleet*' -o -nouser -o -nogroup
    grep -rIl sparkfleet /etc /run/systemd/network /run/NetworkManager/system-connections
    systemctl list-units --all --plain --no-legend '*sparkfleet*'
    systemctl list-unit-files --no-legend --state=enabled | cut -d ' ' -f 1
    nft list tables
    apt-mark showhold
    ip -4 -oneline address | awk '{{print $2, $4}}'
    ip -oneline link | awk '{{print $2, $3, $5}}'
    grep . /proc/sys/net/ipv4/conf/*/arp_ignore /proc/sys/net/ipv4/conf/*/arp_announce
    grep -H . /proc/sys/vm/compaction_proactiveness
"""


def take(sparks):
    """The backups of passwd and its like, which every useradd writes anew, count only if they name us."""
    found = sparks.lab.each(lambda host: (host.name, sparks.on(host.name, _SCRIPT, check=False)))
    return {f"{name} {line}" for name, text in found for line in text.splitlines()}


def differences(before, after, *but):
    lines = [f"- {line}" for line in before - after] + [f"+ {line}" for line in after - before]
    return sorted(line for line in lines if not any(part in line for part in but))
