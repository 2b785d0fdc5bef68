"""The patches that come with sparkfleet. Each module here is one, named with dashes for underscores.

A module's docstring says why it exists, where it came from and when to drop it. It defines `PACKAGE`,
`plan(tree, machine) -> Proposal` and, if an environment variable may turn it on, `SWITCH`.
"""
