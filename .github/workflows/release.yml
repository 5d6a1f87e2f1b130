# A tag such as v0.1.0 builds every wheel and the sdist, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash -eo pipefail -l {0} # a login shell, which activates micromamba's environment

jobs:
  sdist:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - if: github.ref_type == 'tag'
        run: python3 scripts/check_tag.py "$GITHUB_REF_NAME"
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheel:
    needs: sdist # so that a wrong tag fails before hours of compiling
    runs-on: ubuntu-latest
    container:
      image: almalinux:8 # glibc 2.28, as old as torch's wheels allow
      volumes: ["/mnt:/scratch"] # the larger disk, for some 30 GB of torches
    strategy:
      fail-fast: false
      matrix: # a Python's wheels share their torches and their bindings
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      # CUDA 12.6 takes no GCC later than 13.
      - run: dnf install --assumeyes git tar bzip2 which gcc-toolset-13-gcc-c++
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: release
          create-args: python=${{ matrix.python }} pip
      - name: Build and verify
        env:
          PIP_NO_CACHE_DIR: "1"
        run: |
          source /opt/rh/gcc-toolset-13/enable
          python scripts/build_wheels.py --cuda 12.6 12.8 13.0 cpu --cache /scratch/safeops
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes-file CHANGELOG.md
