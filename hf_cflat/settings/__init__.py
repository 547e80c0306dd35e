"""Parsing of settings from command-line flags and YAML files."""
