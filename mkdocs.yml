site_name: stablenum
site_description: Prevent, find and repair NaNs in JAX.
theme:
  name: readthedocs
nav:
  - index.md
  - my-loss-is-nan.md
  - reports.md
  - why.md
  - checker.md
  - dumps.md
  - audit.md
  - functions.md
  - layers.md
  - optax.md
  - keras.md
  - ranges.md
  - loss-scaling.md
  - stabilize.md
  - performance.md
  - limits.md
  - migrating.md
  - architecture.md
  - reference.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
