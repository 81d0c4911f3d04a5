site_name: keras-lrr
site_dir: build/site
theme:
  font: false
validation:
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: table
            docstring_options:
              warn_unknown_params: false
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
nav:
  - index.md
  - Using the optimizers:
      - auto-shampoo.md
      - recipes.md
      - fine-tuning.md
      - tuning.md
      - optimizers.md
      - saving.md
      - devices.md
      - compatibility.md
  - Comparing and tuning:
      - python.md
      - cli.md
      - results-folder.md
      - data.md
      - models.md
  - Measurements:
      - time-to-accuracy.md
      - performance.md
      - results.md
      - guide-evidence.md
      - papers.md
  - api.md
  - contributing.md
