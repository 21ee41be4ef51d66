"""The echo of torch tensors between two Python processes. driver/python.py runs it."""
