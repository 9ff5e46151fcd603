"""What PyTorch adds to a call: custom ops, gradients, tracing and its own GEMM for many rows.

Importing this package registers nothing. Each module that defines ops does so when it is imported.
"""
