"""Two apt repositories of stand-in packages, named and related as Ubuntu's and NVIDIA's are."""

import hashlib
import subprocess
import tempfile
from email.utils import formatdate
from pathlib import Path

HOST = Path(__file__).with_name("host")
DRIVER, OLD_DRIVER = "580.173.02", "580.95.05"
KERNEL, KHO_KERNEL = "6.17.0-1032-nvidia", "7.0.0-1019-nvidia"
META = "linux-nvidia-hwe-24.04"
MODULES = "linux-modules-nvidia-580-open-nvidia-hwe-24.04"
NVCC = "#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n[ \"$1\" = --version ]\n"


def build(folder):
    """Fills `ubuntu` and `cuda` in the folder, and returns the fingerprint of the latter's key."""
    ubuntu, cuda = folder / "ubuntu", folder / "cuda"
    driver(ubuntu, DRIVER, "0ubuntu0.24.04.1")
    image = {f"boot/vmlinuz-{KERNEL}": "", "DEBIAN/postinst": "#!/bin/sh\nupdate-grub\n"}
    package(ubuntu, META, "6.17.0-1032.32", image)
    fits = f"nvidia-kernel-common-580 (= {DRIVER}-0ubuntu0.24.04.1)"
    package(ubuntu, MODULES, "6.17.0-1032.32", {f"usr/lib/modules/{KERNEL}/nvidia.ko": DRIVER}, fits)
    for name in ("rdma-core", "ibverbs-providers", "ibverbs-utils"):
        package(ubuntu, name, "50.0-2")
    # Newer than Ubuntu's, so apt prefers it, and then the prebuilt module does not fit.
    driver(cuda, "580.178.04", "1ubuntu1")
    package(cuda, "cuda-toolkit-13-0", "13.0.2-1", {"usr/local/cuda/bin/nvcc": NVCC})
    index(ubuntu)
    index(cuda)
    return _sign(cuda)


def index(repository):
    """Lists the newest version of each package."""
    (repository / "Packages").write_bytes(_output("dpkg-scanpackages", ".", cwd=repository))


def nvidia_smi(version):
    return (HOST / "nvidia-smi").read_text().replace("VERSION", version)


def driver(repository, version, revision):
    full = f"{version}-{revision}"
    package(repository, "nvidia-kernel-common-580", full)
    needs = f"nvidia-kernel-common-580 (= {full})"
    package(repository, "nvidia-driver-580-open", full, {"usr/bin/nvidia-smi": nvidia_smi(version)}, needs)


def package(repository, name, version, files=None, depends=None):
    repository.mkdir(parents=True, exist_ok=True)
    fields = {"Package": name, "Version": version, "Architecture": "all", "Depends": depends}
    fields |= {"Maintainer": "sparkfleet", "Description": "A stand-in"}
    control = "".join(f"{key}: {value}\n" for key, value in fields.items() if value)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "root")
        for path, text in {"DEBIAN/control": control, **(files or {})}.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(text)
        for path in (root, *root.rglob("*")):
            path.chmod(0o755)
        _output("dpkg-deb", "--root-owner-group", "-Znone", "--build", root, repository)


def _sign(repository):
    listed = (repository / "Packages").read_bytes()
    sums = f"SHA256:\n {hashlib.sha256(listed).hexdigest()} {len(listed)} Packages\n"
    release = f"Origin: NVIDIA\nLabel: NVIDIA CUDA\nDate: {formatdate(usegmt=True)}\n{sums}"
    with tempfile.TemporaryDirectory() as home:
        gpg = ("gpg", "--homedir", home, "--batch", "--passphrase", "")
        try:
            _output(*gpg, "--quick-generate-key", "A stand-in", "ed25519", "sign", "never")
            (repository / "InRelease").write_bytes(_output(*gpg, "--clearsign", input=release.encode()))
            (repository / "3bf863cc.pub").write_bytes(_output(*gpg, "--armor", "--export"))
            listing = _output(*gpg, "--with-colons", "--list-keys").decode()
        finally:
            _output("gpgconf", "--homedir", home, "--kill", "gpg-agent")
    return next(line.split(":")[9] for line in listing.splitlines() if line.startswith("fpr:"))


def _output(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout
