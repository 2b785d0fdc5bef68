"""Lets exllamav3 0.0.43 compile on ARM.

Why: its CPU all-reduce is written in x86 intrinsics. vLLM's collectives replace it, so a stub will do.
Origin: written for sparkfleet, against the headers of exllamav3 0.0.43.
Drop when: no stack pins an exllamav3 before 1.5.2, which guards that code itself.
"""

from sparkfleet.patches.kinds.shapes import sha256
from sparkfleet.patches.tree.conflict import Conflict
from sparkfleet.patches.tree.files import File
from sparkfleet.patches.tree.views import Tree
from sparkfleet.patches.verdicts import Proposal, Verdict

PACKAGE = "exllamav3"

_EXT = "exllamav3/exllamav3_ext"
_HASHES = {
    "avx2_target.cpp": "40e7445f6d25d0ec26185c9c258dc5409291218141e11b22352e96e0f0e9d7d0",
    "avx512_target.cpp": "4f9b51075f769c34884e2b1510328b814b71fa0bb71fb0fdd92b72ebc9ba447a",
    "parallel/all_reduce_cpu_avx2.cpp": "903f14178e4e1451b259fe06d5c3987f86e3c0f5de2de4715998faafd6040b81",
    "parallel/all_reduce_cpu_avx512.cpp": "ccfd0eedfba4ace032bbcc5d2864b8118f30e6447080e4b5cb925f6d082b865b",
}
_X86 = {f"{_EXT}/{name}": known for name, known in _HASHES.items()}
_DISABLED = ".x86-disabled"  # the build takes every .cpp that it finds
_STUB_PATH = f"{_EXT}/arm64_no_x86.cpp"
_STUB = """\
// Stands in for the *.x86-disabled sources, which cannot be compiled for ARM.
#include <stdexcept>

#include "avx2_target.h"
#include "avx512_target.h"
#include "parallel/all_reduce_cpu_avx2.h"
#include "parallel/all_reduce_cpu_avx512.h"

[[noreturn]] static void unavailable()
{
    throw std::runtime_error("The CPU all-reduce needs x86. On ARM, use the device collectives (NCCL).");
}

bool is_avx2_supported() { return false; }
bool is_avx512_supported() { return false; }

void enable_fast_fp() {}
void enable_fast_fp_avx2() {}
void enable_fast_fp_avx512() {}

void perform_cpu_reduce(PGContext*, size_t, uint32_t, uint8_t*, size_t) { unavailable(); }
void perform_cpu_reduce_avx2(PGContext*, size_t, uint32_t, uint8_t*, size_t) { unavailable(); }
void perform_cpu_reduce_avx512(PGContext*, size_t, uint32_t, uint8_t*, size_t) { unavailable(); }
void bf16_add_inplace_avx512(uint16_t* __restrict, const uint16_t* __restrict, size_t) { unavailable(); }
"""


def plan(tree: Tree, machine: str) -> Proposal:
    if machine != "aarch64":
        return Proposal(Verdict.NOT_APPLICABLE, f"it is for aarch64, and the target is {machine}")
    sources = {path: tree.read(path) for path in _X86}
    traces = [path for path in (*(path + _DISABLED for path in _X86), _STUB_PATH) if tree.read(path)]
    if traces:
        disabled = all(sha256(tree, path + _DISABLED) == known for path, known in _X86.items())
        if disabled and not any(sources.values()) and tree.text(_STUB_PATH) == _STUB:
            return Proposal(Verdict.APPLIED, "the x86 sources are disabled and the stub is there")
        raise Conflict(f"it is half applied, or was edited since: {traces[0]} is there. Reinstall exllamav3")
    if all("EXL3_AARCH64_STUB" in (tree.text(path) or "") for path in _X86 if "all_reduce" in path):
        return Proposal(Verdict.NOT_NEEDED, "upstream guards its x86 code (EXL3_AARCH64_STUB)")
    if unknown := [path for path, known in _X86.items() if sha256(tree, path) != known]:
        raise Conflict(f"missing, or not as in 0.0.43: {', '.join(unknown)}. Use 0.0.43, or 1.5.2 and later")

    files: dict[str, File | None] = {_STUB_PATH: File(_STUB.encode())}
    for path, source in sources.items():
        files |= {path: None, path + _DISABLED: source}
    return Proposal(Verdict.APPLIES, "four x86 sources give way to a stub", files)
