project:
  type: website
  output-dir: _docs
  render: ["*.ipynb", "!internals/"]

format:
  html:
    theme: {light: [cosmo, styles.scss], dark: [darkly, styles.scss]}
    grid: {body-width: 860px}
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
          - switching.ipynb
      - {text: Why subclasses are slow, href: why_subclasses_are_slow.ipynb}
      - section: API
        contents: api/*.ipynb
      - benchmarks.ipynb
      - contributing.ipynb
