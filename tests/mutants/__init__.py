"""Breaks each check in turn, and confirms that a test fails: `python -m tests.mutants`.

A copy of the project is built once, with every mutant behind a switch. checks.py says which code is a check, sites.py
puts in the switches, and runner.py is the pytest plugin that throws them.
"""
