"""Parsers of VNN-LIB, YAML properties, Python-style conditions and point files."""
