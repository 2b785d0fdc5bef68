"""What a deploy imports, for `Forks`. Never import it in pytest's process: gevent would patch that."""

from importlib import import_module

from tests.site import forked_ansible

# pyinfra's comes first, as in its command, since it patches the standard library for gevent.
_MODULES = (
    "pyinfra_cli.main",
    "sparkfleet.release.apply",
    "sparkfleet.site.inventory",
    "sparkfleet.site.groups",
    "sparkfleet.site.more_hosts",
    "sparkfleet.site.variables",
    "sparkfleet.stages",
    "sparkfleet.serving",
)

_readers = forked_ansible.start()
for _name in _MODULES:
    import_module(_name)
forked_ansible.install(_readers)

# Each of these reads all of the runtime's files, once in a process.
import_module("sparkfleet.remote.bundle").bundle_digest()
import_module("sparkfleet.remote.bundle").compiled_bundle()
import_module("sparkfleet.builds.runtime_wheel").runtime()
