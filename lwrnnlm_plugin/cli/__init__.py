"""The lwrnnlm command. Heavy modules are imported inside each command."""
