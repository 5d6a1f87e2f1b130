import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent))

from build_support.extension import Build, extension

setup(ext_modules=[extension()], cmdclass={"build_ext": Build})
