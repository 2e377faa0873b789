site_name: stablenum
site_description: Prevent, find and repair NaNs in JAX.
theme:
  name: readthedocs
extra_css: [tables.css]
nav:
  - Tutorial: index.md
  - Guides:
      - my-loss-is-nan.md
      - run.md
      - spikes.md
      - precision.md
      - audit.md
      - stabilize.md
      - recipes.md
      - keras.md
      - migrating.md
  - Reference:
      - reports.md
      - patches.md
      - checker.md
      - dumps.md
      - functions.md
      - layers.md
      - optax.md
      - limits.md
      - performance.md
      - reference.md
  - Internals:
      - architecture.md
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
