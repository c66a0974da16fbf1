"""The subcommands of `nichelens`."""
