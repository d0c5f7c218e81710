"""The demo text: the language reference that ships with Python."""

from pathlib import Path

from common.files import write


def demo_text() -> str:
    from pydoc_data.topics import topics

    # Topics share paragraphs, and a repeated one would be both trained on and held out.
    paragraphs = (
        part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    return "\n\n".join(
        {" ".join(part.split()): part for part in paragraphs if part.strip()}.values()
    )


def demo_file(folder: Path) -> str:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    write(folder / "demo.txt", demo_text().encode())
    return str(folder / "demo.txt")
