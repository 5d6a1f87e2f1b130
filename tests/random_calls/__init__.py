"""Random calls of every op, against NumPy and against stock. A seed gives the same call everywhere.

draw.py makes the arguments, calls.py says what each op must do with them, and compare.py tries it.
"""
