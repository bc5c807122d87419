site_name: pyro_localw2
site_description: Learn how the parameters of a dynamical system vary between subjects, in Pyro.
strict: true
use_directory_urls: false  # so that site/index.html opens without a server
watch: [README.md, tutorials, pyro_localw2]
hooks: [docs/hooks/pages.py, docs/hooks/names.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Paths are from the repository's root. The notebooks follow their index by themselves.
nav:
  - Home: README.md
  - Tutorials:
      - tutorials/README.md
  - Manual:
      - docs/start.md
      - docs/models.md
      - docs/data.md
      - docs/dynamics.md
      - docs/fitting.md
      - docs/simulators.md
      - docs/analysis.md
      - docs/knowledge.md
      - docs/library.md
      - docs/decisions.md
      - docs/stochastic.md
      - docs/formats.md
      - docs/samplers.md
      - docs/choosing.md
      - docs/translating.md
      - docs/troubleshooting.md
      - docs/gpu.md
  - Evidence:
      - docs/figures.md
      - docs/speed.md
      - docs/reproduction.md
  - Inside:
      - docs/method.md
      - docs/architecture.md
  - docs/api.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.sections, toc.follow]
extra_css: [docs/hooks/site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub does

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/hooks/docstrings.py]
            docstring_options: {warn_unknown_params: false, warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
