"""source.patch on bare hosts, over pyinfra's own SSH connector and a plain inventory."""

import platform

import pytest

from tests.operations.project import Project, checked, operation
from tests.patches.support import CORE, RAISED

SITE = "/opt/venv/site-packages"
MAKE = (
    "mkdir -p {0}/pkg && cd {0} && touch pkg/__init__.py && cat > pkg/core.py && chmod 640 pkg/core.py "
    "&& chown -R {1}: ."
)
LISTING = "find {} -printf '%p %u %g %m\\n' -type f -exec sha256sum {{}} + | sort"


@pytest.fixture(scope="module")
def lab(new_module_lab):
    return new_module_lab(hosts=2)


@pytest.fixture
def project(lab, tmp_path):
    project = Project(tmp_path)
    login = {
        "ssh_user": "spark",
        "ssh_key": str(lab.folder / "id_ed25519"),
        "ssh_known_hosts_file": str(lab.folder / "known_hosts"),
    }
    hosts = [(host.name, login | {"ssh_hostname": host.address}) for host in lab.hosts]
    (tmp_path / "hosts.py").write_text(f"hosts = {hosts!r}\n")

    def run(*flags, status=0):
        done = lab.pyinfra("hosts.py", "deploy.py", *flags, cwd=tmp_path, input="\n", check=False)
        return checked(done.stdout, done.returncode, status)

    project.run = run
    return project


def test_under_sudo_owners_and_modes_stay_and_a_conflict_stops_only_its_host(lab, project):
    for host in ("spark-1", "spark-2"):
        lab.on(host, MAKE.format(SITE, "daemon"), input=CORE)
    before = lab.on("spark-1", LISTING.format(SITE)).stdout
    project.write(operation("patches/new.diff", SITE))
    assert "as with _sudo=True" in project.run("-y", status=1)

    note = operation("scripts/note.py", SITE, env={"NOTE": "four"}, _sudo=True, _get_pty=True)
    project.write(operation("patches/new.diff", SITE, _sudo=True), note)
    plan = project.run("--dry")
    assert (plan.count("+NEW = 1"), plan.count("The diff is the same as on")) == (1, 2)

    lab.on("spark-2", f"sed -i s/1/9/ {SITE}/pkg/core.py")
    assert "[spark-2] patches/new.diff conflicts" in project.run("-y", status=1)
    assert lab.on("spark-2", f"ls -A {SITE}").stdout == "pkg\n"
    assert lab.on("spark-1", f"cat {SITE}/pkg/core.py").stdout == f"{RAISED}NOTE = '{platform.machine()} 4'\n"
    owners = lab.on("spark-1", f"cd {SITE}/pkg && stat -c '%U %G %a' core.py sub sub/new.py").stdout
    assert owners.splitlines() == ["daemon daemon 640", "daemon daemon 755", "daemon daemon 644"]

    # The tree's owner can go on from what root has written.
    as_owner = {"present": False, "_sudo": True, "_sudo_user": "daemon"}
    project.write(*(operation(name, SITE, **as_owner) for name in ("scripts/note.py", "patches/new.diff")))
    project.run("--limit", "spark-1")
    assert lab.on("spark-1", LISTING.format(SITE)).stdout == before


def test_hosts_run_a_script_side_by_side_also_through_a_labs_own_connector(lab, project):
    tree = "/srv/both"
    lab.each(lambda host: lab.on(host.name, MAKE.format(tree, "root"), input=f"{CORE}HOST = '{host.name}'\n"))
    project.write(operation(str(project.folder / "scripts/note.py"), tree, env={"NOTE": ""}, _sudo=True))
    lab.deploy(str(project.folder / "deploy.py"), "-y")
    for host in ("spark-1", "spark-2"):
        patched = f"{CORE}HOST = '{host}'\nNOTE = '{platform.machine()} 0'\n"
        assert lab.on(host, f"cat {tree}/pkg/core.py").stdout == patched


def test_it_needs_no_root_and_takes_passwords(lab, project):
    lab.on("spark-1", "useradd -m owner && chpasswd", input="owner:of-owner\nspark:of-spark\n")
    lab.on("spark-1", "echo 'spark ALL=(ALL) PASSWD: ALL' > /etc/sudoers.d/zz-password")
    trees = {"/home/spark/a": "spark", "/home/spark/b": "spark", "/srv/c": "root", "/srv/d": "owner"}
    for tree, owner in trees.items():
        lab.on("spark-1", MAKE.format(tree, owner), input=CORE)
    fix = "patches/raise.diff"
    project.write(
        operation(fix, "~/a"),
        operation(fix, ".", _chdir="/home/spark/b", _timeout=60),
        operation(fix, "/srv/c", _sudo=True, _sudo_password="of-spark"),
        operation(fix, "/srv/d", _su_user="owner", _su_password="of-owner"),
    )
    try:
        said = project.run("-y", "-vvv", "--limit", "spark-1")
    finally:
        lab.on("spark-1", "rm /etc/sudoers.d/zz-password")
    assert [lab.on("spark-1", f"cat {tree}/pkg/core.py").stdout for tree in trees] == [RAISED] * 4
    assert "of-owner" not in said and "of-spark" not in said
