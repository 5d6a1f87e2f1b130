"""Breaks each check in turn, and confirms that a test fails: `python -m tests.mutants`.

A copy of the project is built once, with every mutant behind a switch. sites.py finds the checks
and puts in the switches, and runner.py is the pytest plugin that throws them.
"""
