"""pyinfra's connection to a host, made by the `ssh` program, so that whatever logs in with that works."""
