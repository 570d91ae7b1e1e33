site_name: numba_hopper
strict: true
theme:
  name: readthedocs
  highlightjs: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: public
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Writing kernels:
      - Guide: guide.md
      - Kernel Python: language.md
      - Reductions: reductions.md
      - Blackwell: blackwell.md
  - Running them:
      - Compiling and launching: launching.md
      - Your own operations: ops.md
      - PyTorch: pytorch.md
      - Debugging and testing: debugging.md
      - Race checks for existing tests: drop-in.md
      - Memory analysis: memory-analysis.md
      - Timelines and pictures: timeline.md
      - Dask: dask.md
  - Ready-made kernels:
      - matmul: kernels/matmul.md
      - attention: kernels/attention.md
      - softmax, rms_norm, cross_entropy: kernels/rows.md
      - topk: kernels/topk.md
      - bincount: kernels/bincount.md
      - jacobi: kernels/jacobi.md
  - API reference:
      - Top-level names: api/top_level.md
      - Building blocks: api/building_blocks.md
      - PTX instructions: reference/README.md
      - nh.kernels: api/kernels.md
      - nh.ops: api/ops.md
      - Profiling: api/profiling.md
      - Errors: api/errors.md
  - Background:
      - Benchmarks: benchmarks.md
      - Porting: porting.md
      - Limits: limits.md
      - Architecture: architecture.md
      - Simulator internals: simulator-internals.md
# Generated, and reached from their own index.
not_in_nav: |
  reference/*.md
