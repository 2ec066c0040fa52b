project:
  type: website
  output-dir: _docs
  render: ["*.ipynb", "changelog.md"]

format:
  html:
    theme: {light: [cosmo, styles.scss], dark: [darkly, styles.scss]}
    grid: {body-width: 860px}
    respect-user-color-scheme: true
    toc: true
    highlight-style: a11y
    include-after-body: search.html

website:
  title: tensorcast
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: docked
    contents:
      - {text: Start, href: index.ipynb}
      - cast_to_tensor.ipynb
      - {section: Tutorials, contents: tutorials/*.ipynb}
      - switching.ipynb
      - {section: API, contents: api/*.ipynb}
      - {text: Why subclasses are slow, href: why_subclasses_are_slow.ipynb}
      - benchmarks.ipynb
      - changelog.md
      - contributing.ipynb
      - section: Internals
        contents:
          - architecture.ipynb
          - {section: Foundations, contents: internals/base/*.ipynb}
          - {section: Opening a batch, contents: internals/batch/*.ipynb}
          - {section: Conversion, contents: internals/convert/*.ipynb}
          - {section: Metadata, contents: internals/metadata/*.ipynb}
          - {section: Samples, contents: internals/samples/*.ipynb}
          - {section: Kernels, contents: internals/kernels/*.ipynb}
          - {section: Frameworks, contents: internals/frameworks/*.ipynb}
          - {section: Pooling, contents: internals/pool/*.ipynb}
          - {section: Loading, contents: internals/loading/*.ipynb}
          - {section: Pixels, contents: internals/images/*.ipynb}
          - {section: The store, contents: internals/cache/*.ipynb}
          - {section: Replicas, contents: internals/parallel/*.ipynb}
          - {section: Collecting, contents: internals/collect/*.ipynb}
          - {section: The step, contents: internals/amp/*.ipynb}
          - {section: Hooks, contents: internals/hooks/*.ipynb}
          - {section: Pillow, contents: internals/pillow/*.ipynb}
          - {section: Fused steps, contents: internals/steps/*.ipynb}
          - {section: Fetching, contents: internals/fetching/*.ipynb}
          - {section: Diagnoses, contents: internals/diagnosis/*.ipynb}
          - internals/99_package.ipynb
