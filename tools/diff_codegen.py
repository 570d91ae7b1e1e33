"""Compare the normalized PTX of the shipped kernels between two commits. No GPU is needed.

    python tools/diff_codegen.py main                  # main against the working tree
    python tools/diff_codegen.py OLD NEW -k gemm/split_k -k softmax

The exit status is 0 if the PTX is identical, 1 if it differs, and 2 if a case failed to compile.
The cases are listed in codegen_cases.py. Each one's PTX is cached under a hash of the source tree.
"""

import argparse
import difflib
import hashlib
import importlib.metadata
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

import codegen_cases

REPOSITORY = Path(__file__).resolve().parents[1]
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "numba_hopper_codegen")
SOURCE_DIRECTORIES = ("numba_hopper", "examples")

_COMMENT_OR_LOCATION = re.compile(r"//.*|^\s*\.(loc|file)\s.*", re.MULTILINE)
_REGISTER_DECLARATION = re.compile(r"^\s*\.reg\s+\S+\s+%\w+<\d+>;", re.MULTILINE)
_NUMBA_ENVIRONMENT = re.compile(r"^.*\.global .*NumbaEnv.*", re.MULTILINE)
_RENAMED_TOKEN = re.compile(
    r"%(?P<register>rs|rd|fd|r|f|p|hh|h)\d+\b"
    r"|(?P<label>\$L__\w+)"
    r"|(?<![\w$%.])(?P<symbol>(_ZN|_?\$_?|_cudapy_|__local_depot|tile_\d|p_)[\w$]*?)(?=_param_\d+\b|[^\w$])"
)


def normalize_ptx(ptx):
    """Return PTX lines without comments, and with symbols, labels and registers numbered by first use."""
    for pattern in (_COMMENT_OR_LOCATION, _REGISTER_DECLARATION, _NUMBA_ENVIRONMENT):
        ptx = pattern.sub("", ptx)
    numbers = defaultdict(dict)

    def rename(match):
        prefix = f"%{match['register']}" if match["register"] else "label" if match["label"] else "symbol"
        return f"{prefix}{numbers[prefix].setdefault(match[0], len(numbers[prefix]))}"

    lines = (" ".join(line.split()) for line in _RENAMED_TOKEN.sub(rename, ptx).splitlines())
    return [line for line in lines if line]


def export_tree(revision, directory):
    """Copy the sources of a commit, or of the working tree if `revision` is None, into `directory`."""
    if revision is None:
        for path in itertools.chain(*((REPOSITORY / name).rglob("*.py") for name in SOURCE_DIRECTORIES)):
            target = directory / path.relative_to(REPOSITORY)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(path.read_bytes())
        return
    archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", revision, *SOURCE_DIRECTORIES])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")


def hash_tree(directory):
    """Hash everything that determines the PTX: the sources, the cases and the toolchain."""
    toolchain = sorted(
        (package.name, package.version)
        for package in importlib.metadata.distributions()
        if re.fullmatch(r"numba|numba.cuda|numpy|llvmlite|nvidia.(nvvm|nvjitlink|cuda.nvcc).*", package.name)
    )
    digest = hashlib.sha256(repr((sys.version, toolchain)).encode())
    digest.update(Path(codegen_cases.__file__).read_bytes())
    for path in sorted(directory.rglob("*.py")):
        relative_path = path.relative_to(directory)
        if relative_path.parts[:2] != ("numba_hopper", "sim"):
            digest.update(repr((relative_path.as_posix(), path.read_bytes())).encode())
    return digest.hexdigest()[:24]


def compile_cases(revision, names):
    """Return each case's (kernel name, PTX) pairs at `revision`, omitting the cases that fail."""
    with tempfile.TemporaryDirectory() as tree:
        export_tree(revision, Path(tree))
        output_directory = CACHE_DIRECTORY / hash_tree(Path(tree))
        output_directory.mkdir(parents=True, exist_ok=True)
        paths = {name: codegen_cases.get_result_path(output_directory, name) for name in names}
        if missing := [name for name, path in paths.items() if not path.exists()]:
            print(f"Compiling {len(missing)} cases of {revision or 'the working tree'}", file=sys.stderr)
            environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "NUMBA_HOPPER_DEBUG": "0"}
            command = [sys.executable, codegen_cases.__file__, tree, output_directory, *missing]
            subprocess.run(command, cwd=tree, env=environment, check=False)
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def diff_kernels(old_kernels, new_kernels):
    """Yield the lines of a unified diff of two lists of (kernel name, PTX) pairs."""
    for old, new in itertools.zip_longest(old_kernels, new_kernels, fillvalue=("(no kernel)", "")):
        yield from difflib.unified_diff(
            normalize_ptx(old[1]), normalize_ptx(new[1]), old[0], new[0], n=2, lineterm=""
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit (default: HEAD)")
    parser.add_argument("new", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("-k", dest="prefixes", action="append", help="only the cases with this prefix")
    parser.add_argument("--max-lines", type=int, default=30, help="diff lines shown per case (default: 30)")
    parser.add_argument("--list", action="store_true", help="list the cases and exit")
    options = parser.parse_args()
    for prefix in options.prefixes or ():
        if not any(name.startswith(prefix) for name in codegen_cases.CASES):
            parser.error(f"no case starts with {prefix!r}; see --list")
    names = [name for name in codegen_cases.CASES if name.startswith(tuple(options.prefixes or [""]))]
    if options.list:
        print("\n".join(names))
        return 0

    try:
        old, new = (compile_cases(revision, names) for revision in (options.old, options.new))
    except subprocess.CalledProcessError as error:
        parser.error(str(error))
    status = 0
    for name in names:
        if name not in old or name not in new:
            print(f"FAILED     {name}")
            status = 2
        elif diff := list(diff_kernels(old[name], new[name])):
            print(f"DIFFERENT  {name} ({len(diff)} diff lines)", *diff[: options.max_lines], sep="\n    ")
            status = max(status, 1)
        else:
            print(f"identical  {name} ({', '.join(kernel_name for kernel_name, _ in new[name])})")
    return status


if __name__ == "__main__":
    sys.exit(main())
