site_name: fnrl
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  /site/*.py
  __pycache__/
extra_css: [site/wide.css]
hooks: [docs/site/hooks.py]

theme:
  name: material
  font: false
  palette: { primary: blue grey, accent: blue }
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc: { permalink: true, toc_depth: 3 }
  - tables
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warnings: false }
            docstring_section_style: list
            extensions: [docs/site/real_defaults.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - fnrl: README.md
      - tutorial.md
      - cleanrl.md
      - stable-baselines3.md
      - results.md
  - Experiments:
      - experiments.md
      - environments.md
      - scores.md
      - tuning.md
      - statistics.md
      - figures.md
      - published-curves.md
      - troubleshooting.md
  - Algorithms:
      - algorithms/README.md
      - algorithms/on-policy.md
      - algorithms/off-policy.md
      - algorithms/xqc-flashsac.md
      - algorithms/model-based.md
      - algorithms/multi-stage.md
      - images.md
      - memory.md
      - actions.md
      - replay.md
  - Your own code:
      - extending.md
      - your-code.md
      - research-parts.md
      - recipes.md
      - constraints.md
      - testing.md
      - diagnostics.md
      - profiling.md
      - notebooks.md
  - Speed:
      - performance.md
      - wide-networks.md
      - gpu.md
  - Reference:
      - reference/training.md
      - reference/results.md
      - reference/algorithms.md
      - settings.md
      - reference/parts.md
      - reference/tools.md
      - reference/commands.md
      - stored-format.md
      - CHANGELOG.md
  - The project:
      - CONTRIBUTING.md
      - architecture.md
      - engine.md
