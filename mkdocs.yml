site_name: AdaRoll-JAX
strict: true
use_directory_urls: false  # so that the built pages open from a folder
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., solver]
          options:
            preload_modules: [adaroll_solver]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "!^check$"]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - training.md
  - long_replies.md
  - before_and_after.md
  - The task:
      - data.md
      - rewards.md
      - episodes.md
      - agents.md
      - teachers.md
  - The method:
      - strategies.md
      - method.md
      - allocators.md
      - objectives.md
  - evaluation.md
  - devices.md
  - trl.md
  - Reference:
      - settings.md
      - reference.md
      - architecture.md
      - engines.md
      - measurements.md
