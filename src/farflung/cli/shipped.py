"""The recipes inside the package. Each starts with a comment that says what it is."""

from pathlib import Path

from farflung.errors import BadInputError, suggestion

SHIPPED = {path.stem: path for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))}


def find_recipe(name_or_path: str) -> Path:
    """A file of that name comes first."""
    path = Path(name_or_path).expanduser()
    if path.is_file() or path.suffix or len(path.parts) != 1:
        return path
    if name_or_path not in SHIPPED:
        raise BadInputError(f"{name_or_path!r} is neither a file nor a recipe. {suggestion(name_or_path, SHIPPED)}")
    return SHIPPED[name_or_path]


def list_recipes() -> str:
    titles = {name: path.read_text().splitlines()[0].removeprefix("# ") for name, path in SHIPPED.items()}
    lines = [f"{name:<19}{title}" for name, title in titles.items()]
    return "\n".join([*lines, "", "Run one with: farflung train --config NAME (or compare, where it says so)"])
