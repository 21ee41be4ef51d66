"""Installs when it is imported, which is all that a fork server can be told to do."""

from ._installing import install

install()
