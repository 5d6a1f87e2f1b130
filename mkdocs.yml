site_name: safeops
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from disk
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]  # it reads the source, so the site needs neither torch nor a build
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            line_length: 88
            merge_init_into_class: true
            inherited_members: [bad_samples, faults, skipped_steps, from_pretrained]
            docstring_section_style: list

nav:
  - Home: index.md
  - Tasks:
      - device-side-assert.md
      - nan-loss.md
      - bad-batches.md
      - production.md
      - drop-ins.md
      - wheels.md
  - Topics:
      - installing.md
      - guard.md
      - watch.md
      - ops.md
      - faults.md
      - causes.md
      - modes.md
      - serving.md
      - parallel.md
      - pytorch.md
      - performance.md
      - benchmark-results.md
  - API reference:
      - reference/functions.md
      - reference/controls.md
      - reference/modules.md
      - reference/torch-scatter.md
      - reference/exceptions.md
  - For contributors:
      - architecture.md
      - testing.md
      - benchmarks.md
      - kernels.md
      - torch-internals.md
  - changelog.md
