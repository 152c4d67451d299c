site_name: sb3_neuroflow
strict: true
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - When to choose it: choosing.md
  - Using it:
      - guide.md
      - Logs and plants: plant.md
      - Agents and goals: agents.md
      - Masks, costs and more: features.md
      - saving.md
      - zoo.md
      - ensembles.md
      - export.md
  - Reference:
      - Parameters: parameters.md
      - api.md
      - results.md
      - speed.md
  - Inside:
      - algorithm.md
      - architecture.md
      - contributing.md
