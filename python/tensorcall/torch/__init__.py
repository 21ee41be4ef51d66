"""The API of PyTorch's RPC framework, on tensorcall: `rpc`, `autograd` and `optim`.

docs/migrating.md lists the differences, and docs/architecture.md says how it works.
"""
