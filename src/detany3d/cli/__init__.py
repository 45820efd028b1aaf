"""The `detany3d` command, a file per subcommand."""
