project:
  type: website
  output-dir: _docs
  render: ["*.ipynb"]

format:
  html:
    theme: {light: [cosmo, styles.scss], dark: [darkly, styles.scss]}
    grid: {body-width: 860px}
    respect-user-color-scheme: true
    toc: true
    highlight-style: a11y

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
      - section: Tutorials
        contents:
          - {text: fastai, href: tutorials/01_fastai.ipynb}
          - {text: Plain PyTorch, href: tutorials/02_pytorch.ipynb}
          - tutorials/03_detection.ipynb
          - tutorials/04_hugging_face.ipynb
          - tutorials/05_lightning.ipynb
          - tutorials/06_several_devices.ipynb
          - tutorials/07_monai.ipynb
          - switching.ipynb
      - {text: Why subclasses are slow, href: why_subclasses_are_slow.ipynb}
      - section: API
        contents: api/*.ipynb
      - benchmarks.ipynb
      - contributing.ipynb
      - section: Internals
        contents:
          - architecture.ipynb
          - {section: Foundations, contents: internals/base/*.ipynb}
          - {section: Opening a batch, contents: internals/batch/*.ipynb}
          - {section: Conversion, contents: internals/convert/*.ipynb}
          - {section: Samples, contents: internals/samples/*.ipynb}
          - {section: Loading, contents: internals/loading/*.ipynb}
          - {section: Replicas, contents: internals/parallel/*.ipynb}
          - {section: Collecting, contents: internals/collect/*.ipynb}
          - {section: The step, contents: internals/amp/*.ipynb}
          - internals/99_package.ipynb
