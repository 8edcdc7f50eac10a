"""MkDocs hooks. The manual links to source files, which the site does not hold."""

import re

#: Every page but the contents is in a subfolder of docs/, so two steps up is the repository's root.
SOURCE_LINK = re.compile(r"\[([^\]]+)\]\(\.\./\.\./([^)]+)\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    """Replace each link to a source file with its text and the file's path."""
    return SOURCE_LINK.sub(
        lambda link: (
            f"`{link[2]}`" if link[1].strip("`") in link[2] else f"{link[1]} (`{link[2]}`)"
        ),
        markdown,
    )
