"""Real release archives, pinned by hash and cached."""

import hashlib
import html
import re
import subprocess
import sys
from functools import cache
from urllib.parse import urljoin
from urllib.request import urlopen

from pip._internal.models.index import PyPI

from sparkfleet.packages.cache import cache_dir
from sparkfleet.packages.index import Platform, wheel
from sparkfleet.patches.tree.views import open_tree
from sparkfleet.site.lock import Pin

# vLLM's older wheels are six times the size of its sdists.
SDISTS = {
    "vllm-0.21.0": "05ff89c3e926b88b77d7878e317a659ffba678afc21c1d48952037aa5457f058",
    "vllm-0.24.0": "0862453adc1f3339f1a0c9dca1179c34d6ed6e118f87b6e5bddd120af614ac66",
    "vllm-0.25.1": "ddbdec3f1c0f21afa70b7eb6ddf3faa29d26b1302ee4b5d5e00ec3af41b0c2e4",
}
WHEELS = {
    "vllm-0.33.0": "e9e404f52c8494b69bd83fe99fe7ecfa9f6b89fbd156d2a9639c24ea41d6d606",
    "vllm-0.34.0": "7d96231fc141ad4b3a441292b77362b285b335ca7d1b0e2ab441d4ebde82f405",
    "vllm-0.35.0": "c83a6cbd23f42e80015d7952c68addc8c4d5605fe13f8374c48d927024ddfe4c",
    "vllm-0.36.0": "e85d962c84a5b1187ff8521b716669be83b97e2d667bf01a5219c6e9b8559c45",
    "exllamav3-0.0.43": "11b7700b89ba8151796c955f7a0a05f404726eb0c95a4fc9eb628bf20e57c7c2",
    "exllamav3-1.0.0": "577e165a866df6c01b4681a723799ca4fc4ed45ee9c6ce2e7d5ce81a9f162ffb",
    "exllamav3-1.4.9": "7261c30a81be5e9561b6820bc584d3302d77568ad527e74ad86eb73802908773",
    "exllamav3-1.6.5": "550c0d04c755f249840e5c1edc26b0e80c7342c33b5d99ad17479abb407e8ded",
}


def archive(release):
    name, version = release.split("-")
    if release in WHEELS:
        return wheel(Pin(name, version, (WHEELS[release],)), Platform("aarch64", "3.12", "2.39"))
    path = cache_dir("test-sdists") / f"{release}.tar.gz"
    if not path.exists():
        content = _download(name, path.name)
        assert hashlib.sha256(content).hexdigest() == SDISTS[release]
        path.with_suffix(".partial").write_bytes(content)
        path.with_suffix(".partial").replace(path)
    return path


@cache
def tree(release):
    return open_tree(archive(release))


def _download(project, file):
    """From pip's index, but not with pip, which would run the sdist's build code."""
    settings = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    index = [PyPI.simple_url, *re.findall(r"\.index-url='(.*)'", settings.stdout)[::-1]][-1]
    with urlopen(f"{index.rstrip('/')}/{project}/", timeout=180) as page:
        link = re.search(rf'href="([^"#]*{re.escape(file)})["#]', page.read().decode())
        address = urljoin(page.url, html.unescape(link[1]))
    with urlopen(address, timeout=180) as response:
        return response.read()
