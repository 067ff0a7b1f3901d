"""Runs the command as ``python -m lwrnnlm_plugin``."""

from lwrnnlm_plugin.cli.main import main

if __name__ == "__main__":
    main(prog_name="lwrnnlm")
