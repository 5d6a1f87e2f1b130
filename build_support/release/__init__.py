"""What scripts/build_wheels.py and scripts/compat.py are made of. It needs only the standard library."""
