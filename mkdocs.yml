# The manual as a site, which `./dev docs` builds. It loads nothing from other hosts, and works from files.
site_name: tensorcall
site_dir: build/site
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, include, python/tensorcall]

nav:
  - Home: index.md
  - Getting started:
      - installing.md
      - tutorial.md
      - running.md
  - Guides:
      - guides/parameter-server.md
      - guides/actors-and-streams.md
      - guides/weight-sync.md
      - guides/leaving-torch-rpc.md
      - guides/slurm-and-kubernetes.md
      - guides/finding-a-hang.md
  - Calls:
      - python.md
      - calls.md
      - services.md
      - references.md
      - memory.md
      - cuda.md
      - faults.md
      - groups.md
      - serialization.md
      - files.md
      - gateway.md
  - Training:
      - migrating.md
      - embeddings.md
      - weight-sync.md
      - plug-ins.md
      - federated.md
  - Operating a job:
      - configuration.md
      - observing.md
      - metrics.md
      - traces.md
      - resources.md
      - security.md
      - transports.md
      - ucx.md
      - tensorpipe.md
  - API reference:
      - api/python.md
      - api/cpp.md
  - Performance:
      - benchmarks.md
      - benchmarking.md
  - Releases:
      - CHANGELOG.md
      - compatibility.md
  - Development:
      - CONTRIBUTING.md
      - building.md
      - architecture.md
      - wire-format.md
      - writing-a-transport.md
      - simulation.md
      - chaos.md
      - fuzzing.md

theme:
  name: material
  # The theme would load its fonts from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.top, toc.follow]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search:
      # So that a search for "join_timeout" finds `Options::join_timeout`.
      separator: '[\s\-.,:;()<>=/]+'
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            # The sources are parsed and never imported, so the site needs no build.
            allow_inspection: false
            docstring_section_style: list
            extensions: [tools/docs/python_reference.py]
            filters: ["!^_", "^__init__$"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            overloads_only: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true

hooks:
  - tools/docs/source_links.py
  - tools/docs/cpp_reference.py
  - tools/docs/appearance.py
