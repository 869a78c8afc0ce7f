site_name: mechuq
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Home: README.md
  - The two papers:
      - tracing.md
      - flue.md
      - results.md
      - Figures: figures/README.md
  - Inside a model:
      - explain.md
      - patching.md
      - circuits.md
  - Comparing methods:
      - runs.md
      - methods.md
      - reports.md
      - studies.md
      - extending.md
  - Scoring answers:
      - checking.md
      - detectors.md
  - Models and data:
      - models.md
      - data.md
      - labels.md
  - Reference:
      - commands.md
      - api.md
      - formats.md
      - guarantees.md
      - engine.md
      - CHANGELOG.md
  - Measurements:
      - benchmarks/README.md
      - benchmarks/combined/README.md
      - training/README.md
      - The shipped detector: mechuq/detector/shipped/README.md
exclude_docs: /*.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]
hooks: [docs/mkdocs_hooks.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            heading_level: 3
            docstring_section_style: list
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
