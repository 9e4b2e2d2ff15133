site_name: langgraph-bounded
site_description: Budgets, quotas, at-most-once writes, retries and caching for LangGraph loops.

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.expand, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
      accent: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
      accent: teal

extra_css: [extra.css]

nav:
  - Quickstart: index.md
  - Budgets:
      - Limits: budgets.md
      - Results from a stopped run: stops.md
  - Agents: agents.md
  - Your own loops: routers.md
  - Writes: writes.md
  - Quotas: quotas.md
  - Retries: retries.md
  - Caching: caching.md
  - Debugging and testing: diagnosis.md
  - Production:
      - Workers and servers: deployment.md
      - Ledgers: ledgers.md
  - Recipes: recipes.md
  - Promises and limits: guarantees.md
  - Alternatives: comparison.md
  - Reference:
      - Python: reference.md
      - The command: cli.md
      - Log records: logging.md
  - Contributing:
      - Architecture: architecture.md
      - Benchmarks: benchmarks.md
      - Stored formats: formats.md
      - Exact rules: rules.md
      - Writing a ledger: stores.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
