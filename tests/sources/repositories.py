"""A small real project with a C extension, in a local git repository."""

import os
import subprocess

PROJECT = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools==80.10.2"]
build-backend = "setuptools.build_meta"
[project]
name = "fork"
version = "1.0"
""",
    "setup.py": """
import os
from setuptools import Extension, setup
macros = [("EXTRA", os.environ.get("FORK_EXTRA", "0"))]
setup(packages=["fork"], ext_modules=[Extension("fork.native", ["native.c"], define_macros=macros)])
""",
    "fork/__init__.py": "NAME = 'upstream'\n",
    "native.c": """#include <Python.h>
#define BASE 100
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "native"};
PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "answer", BASE + EXTRA);
    return module;
}
""",
}


def run_git(folder, *args, stdin=None, check=True):
    """Returns git's output as bytes, or None if it failed. The developer's own git settings play no part."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    # Each commit would else start a second git, to see whether there is anything to tidy.
    untidy = ["-c", "maintenance.auto=false"]
    done = subprocess.run(
        ["git", *identity, *untidy, *args], cwd=folder, env=env, input=stdin, capture_output=True, umask=0o22
    )
    assert not (check and done.returncode), done.stderr
    return None if done.returncode else done.stdout


def git(folder, *args):
    return run_git(folder, *args).decode().strip()


def commit(folder, files):
    """Writes and commits `files`, and returns the commit."""
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    git(folder, "init", "--quiet")
    git(folder, "add", ".")
    git(folder, "commit", "--quiet", "--message=change")
    return git(folder, "rev-parse", "HEAD")
