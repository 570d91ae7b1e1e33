"""Execute the course's notebooks, and store their outputs. No GPU is needed."""

import argparse
from pathlib import Path

import nbclient
import nbformat

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*.ipynb"], help="file names in notebooks/; default all")
    for name in parser.parse_args().names:
        if not (paths := sorted(NOTEBOOK_DIRECTORY.glob(name))):
            parser.error(f"{NOTEBOOK_DIRECTORY} has no {name}")
        for path in paths:
            notebook = nbformat.read(path, as_version=4)
            resources = {"metadata": {"path": NOTEBOOK_DIRECTORY}}
            options = {"record_timing": False, "coalesce_streams": True}
            nbclient.NotebookClient(notebook, resources=resources, **options).execute()
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
