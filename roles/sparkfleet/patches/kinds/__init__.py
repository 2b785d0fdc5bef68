"""The kinds of patch: bundled ones, diffs and scripts. `catalog` tells them apart."""
