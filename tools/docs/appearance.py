"""A MkDocs hook that adds the site's style sheet, and keeps the site independent of any server."""

import json
import logging
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.appearance")

STYLE = "assets/site.css"
# The offline plug-in loads a script from a CDN, unless the site has one whose name includes "iframe-worker".
SEARCH_SHIM = "assets/no-iframe-worker.js"
REMOTE_LOAD = re.compile(r'<(?:img|script|iframe|link)\b[^>]*\b(?:src|href)="((?:https?:)?//[^"]*)')


@event_priority(50)
def on_config(config: MkDocsConfig) -> None:
    config.extra_css.append(STYLE)
    config.extra["polyfills"] = [SEARCH_SHIM]


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, STYLE, abs_src_path=str(Path(__file__).with_name("site.css"))))
    # A browser starts no worker from a file, but it starts one from a blob with the same code.
    (worker,) = (each for each in files if re.search(r"workers/search\..*\.js$", each.src_uri))
    blob = f"URL.createObjectURL(new Blob([{json.dumps(worker.content_string)}]))"
    shim = f"Worker = class extends Worker {{ constructor() {{ super({blob}) }} }}"
    files.append(File.generated(config, SEARCH_SHIM, content=shim))


def on_post_page(output: str, page: Page, config: MkDocsConfig) -> None:
    for address in REMOTE_LOAD.findall(output):
        if not address.startswith(config.site_url or "file:"):
            log.warning("%s loads %s from another host", page.file.src_uri, address)
