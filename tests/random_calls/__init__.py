"""Random calls of every op, against NumPy and against stock. A seed gives the same call everywhere.

draw.py makes the arguments. calls.py, groups.py and subscripts.py say what each op must do with them, and compare.py
tries it in one of the ways of ways.py. data/ has the ops whose reference is stock, and cases.py names them all.
"""
