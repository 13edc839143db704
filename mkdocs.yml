site_name: fstore
site_description: Embed once, probe forever.
site_dir: build/docs
exclude_docs: |
  hooks.py
  __pycache__/
hooks:
  - docs/hooks.py
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            members_order: source
            heading_level: 3
markdown_extensions:
  - admonition
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc:
      permalink: true
nav:
  - index.md
  - walkthrough.md
  - Data: [datasets.md, store.md, format.md, s3.md]
  - Embedding: [models.md, conformance.md, engine.md, export.md, scaling.md]
  - Evaluating: [auto.md, probing.md, scores.md, questions.md, audit.md, predict.md, experiments.md, reports.md, baselines.md]
  - Applications: [deploy.md, packages.md, serving.md]
  - Figures: [speed.md, results.md]
  - Reference: [api.md, cli.md, changelog.md]
  - Developing: [architecture.md, contributing.md]
