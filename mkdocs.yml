# `make docs` links the README, the changelog and docs/ into build/manual, so that the same links work in the site and in a clone.
site_name: loaderspec
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy, search.highlight]

validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

markdown_extensions: [attr_list, mkdocs-click, pymdownx.highlight, pymdownx.superfences, {toc: {permalink: true, toc_depth: 3}}]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # `datasets` has no __init__.py, and is found only as a package of its own.
          paths: [src, src/loaderspec]
          options:
            extensions: [scripts/shared_arguments.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - README.md
      - Contents: docs/README.md
      - docs/tutorial.md
      - docs/from-a-dataloader.md
      - docs/yaml.md
      - docs/moving.md
      - docs/foundry.md
  - Tasks:
      - Language:
          - docs/fine-tuning.md
          - docs/chats.md
          - docs/tokens.md
          - docs/preparing.md
          - docs/text.md
          - docs/embeddings.md
      - Other data:
          - docs/your-own-data.md
          - docs/tables.md
          - docs/windows.md
          - docs/arrays.md
          - docs/images.md
          - docs/labelled-pictures.md
          - docs/audio.md
          - docs/shards.md
          - docs/streams.md
          - docs/buckets.md
      - Shaping data:
          - docs/held-out-data.md
          - docs/operations.md
          - docs/padding.md
          - docs/mixtures.md
      - Running:
          - docs/checkpoints-and-machines.md
          - docs/trained-models.md
          - docs/debugging.md
          - docs/journal.md
          - docs/other-trainers.md
          - docs/extending.md
  - Concepts:
      - docs/concepts.md
      - docs/promises.md
      - docs/bit-exact.md
      - docs/losses.md
      - docs/files.md
      - docs/architecture.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/datasets.md
      - docs/reference/models.md
      - docs/reference/extend.md
      - docs/formats.md
      - docs/benchmarks.md
      - CHANGELOG.md
