"""Runs the RPC tests that are installed with PyTorch against tensorcall.torch. See __main__.py."""
