"""Random calls of the guarded ops whose arithmetic stays stock's, so that stock itself is their reference.

NumPy works out the fault, and the safe data on which stock gives what docs/guard.md promises past it.
"""
