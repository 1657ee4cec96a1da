"""A MkDocs hook that gives the site the repository's layout, so that one relative link serves in both."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PATTERNS = "*.md", "docs/**/*.md", "docs/images/*", "results/**/*.md", "results/**/*.png", "hyperparams/*.yml", "studies/*.*"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.docs_dir).parent
    paths = [path for pattern in (*PATTERNS, "sb3_coherent_lktd/agents/config.py") for path in root.glob(pattern)]
    ours = [File(path.relative_to(root).as_posix(), str(root), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*(file for file in files if file.src_dir != config.docs_dir), *ours])
