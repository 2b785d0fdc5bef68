"""The subcommands of `sparkfleet`, one module each."""
