site_name: tsdiff-edge
site_description: Generate sensor data for worn and faulty machines
strict: true
use_directory_urls: false  # so that the built pages also open from a disk

theme:
  name: material
  font: false  # the default fetches fonts from the internet
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., export, runtime]
          options:
            preload_modules: [tsdiff_export, tsdiff_runtime]
            members: false
            members_order: source
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_bases: false
            show_if_no_docstring: true
            docstring_section_style: list
            show_source: false

nav:
  - Overview: index.md
  - Tutorials:
      - tutorials/plant.md
      - tutorials/bearing.md
  - How to:
      - how-to/train.md
      - how-to/export.md
      - how-to/evaluate.md
      - how-to/generate.md
      - how-to/recordings.md
      - how-to/faults.md
      - how-to/stream.md
      - how-to/assess.md
      - how-to/python.md
      - how-to/jetson.md
  - Reference:
      - reference/glossary.md
      - reference/plant-files.md
      - reference/instruments.md
      - reference/data.md
      - reference/settings.md
      - reference/training.md
      - reference/generating.md
      - reference/rules.md
      - reference/faults.md
      - reference/feeds.md
      - reference/report.md
      - reference/device.md
      - reference/formats.md
      - reference/api.md
  - Method:
      - method/index.md
      - method/plant.md
      - method/mixture.md
      - method/vibration.md
      - method/prognosis.md
      - method/assessment.md
  - Results:
      - results/index.md
      - results/plants.md
      - results/conditions.md
      - results/cmapss.md
      - results/recordings.md
      - results/vibration.md
      - results/faults.md
      - results/prognosis.md
      - results/assessment.md
      - results/speed.md
      - results/checks.md
