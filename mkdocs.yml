site_name: mechuq
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Home: README.md
  - Results: results.md
  - Recipes: recipes.md
  - Using it:
      - checking.md
      - explain.md
      - patching.md
      - tracing.md
      - models.md
      - data.md
      - tasks.md
      - runs.md
      - labels.md
      - judge.md
      - reports.md
      - studies.md
      - detectors.md
  - How it works:
      - methods.md
      - probes.md
      - engine.md
      - speed.md
      - guarantees.md
  - Reference:
      - commands.md
      - formats.md
      - api.md
      - Figures: figures/README.md
  - extending.md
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
