"""The controller side of sparkfleet: pyinfra roles and the command line."""
