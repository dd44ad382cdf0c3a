site_name: rlhf
theme:
  name: readthedocs
  highlightjs: false
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Getting started:
      - tutorial.md
      - ppo.md
      - tuning.md
      - recipes.md
      - python.md
      - using.md
      - migrating.md
  - Research:
      - loop.md
      - extending.md
  - Training:
      - algorithms.md
      - distillation.md
      - data.md
      - rewards.md
      - models.md
      - images.md
      - conversations.md
      - agents.md
      - environments.md
      - code.md
      - pipeline.md
      - choices.md
  - Running:
      - compare.md
      - metrics.md
      - checkpoints.md
      - scaling.md
      - async.md
      - performance.md
  - Reference:
      - configuration.md
      - variables.md
      - api.md
      - families.md
      - glossary.md
      - limits.md
      - results.md
      - changelog.md
  - Development:
      - architecture.md
      - contributing.md
