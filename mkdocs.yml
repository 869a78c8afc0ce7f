site_name: mechuq
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Home: README.md
  - Checking answers:
      - Start here: start-checking.md
      - checking.md
      - detectors.md
      - watching.md
  - Studying a model:
      - Start here: start-exploring.md
      - explain.md
      - patching.md
      - tracing.md
  - Comparing methods:
      - Start here: start-comparing.md
      - runs.md
      - methods.md
      - probes.md
      - reports.md
      - studies.md
      - recipes.md
  - Models and data:
      - models.md
      - data.md
      - tasks.md
      - labels.md
      - judge.md
  - What we measured:
      - results.md
      - Figures: figures/README.md
      - speed.md
      - benchmarks/README.md
      - benchmarks/combined/README.md
      - training/README.md
  - Reference:
      - commands.md
      - api.md
      - formats.md
      - guarantees.md
      - CHANGELOG.md
  - Adding to mechuq:
      - extending.md
      - engine.md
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
