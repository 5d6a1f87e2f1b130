"""Brings the README, the changelog and the examples into the site, and keeps the repository's links to them working."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "examples/": "examples/"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.py")):
        name = path.relative_to(ROOT).as_posix()
        files.append(File.generated(config, OUTSIDE.get(name, name), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for name, in_site in OUTSIDE.items():
        markdown = markdown.replace(f"](../{name}", f"]({in_site}").replace(f"]({name}", f"]({in_site}")
    return markdown.replace("](docs/", "](")
