# The hooks run through uv, so their versions come from uv.lock.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff-check
        entry: uv run --frozen --group lint ruff check --fix --force-exclude
        language: system
        types_or: [python, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff-format
        entry: uv run --frozen --group lint ruff format --force-exclude
        language: system
        types_or: [python, jupyter, markdown]
        require_serial: true
      - id: mypy
        name: mypy
        entry: uv run --frozen --group lint mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: uv run --frozen --group lint lint-imports
        language: system
        types: [python]
        pass_filenames: false
