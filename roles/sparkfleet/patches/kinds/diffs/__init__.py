"""Unified diffs as patches. Start reading at `diff.py`.

A *section* is what a diff says of one file, and a *commit* is the sections that apply together. A *history*
is all that the commits do to one file, through its renames and copies.

Planning a diff goes through these modules in turn: `text` and `parser` read the sections, `depth`,
`stripping` and `shipped` find their files in the tree, `scope` drops what the tree has no use for, `fit`
tries each history with `replay`, and `judging` gives one verdict for all. `hunks` changes one file: with git,
or else with `placing`, whose doubtful results wait for `acceptance`.

For a conflict, `reconstruction` forces the diff onto `drafts` of the files, at the `sites` that are most like
its hunks. That gives the base of a three-way merge, and the text that `showing` prints.
"""
