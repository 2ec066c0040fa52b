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
          - section: Containers and the walk
            contents:
              - internals/00_torch.ipynb
              - internals/01_objects.ipynb
              - internals/02_libraries.ipynb
              - internals/03_kinds.ipynb
              - internals/04_subclasses.ipynb
              - internals/05_globs.ipynb
              - internals/06_walk.ipynb
              - internals/07_outline.ipynb
              - internals/08_patterns.ipynb
              - internals/09_arguments.ipynb
          - section: Conversion
            contents:
              - internals/10_conversion.ipynb
              - internals/11_traced.ipynb
              - internals/12_calls.ipynb
              - internals/13_steps.ipynb
              - internals/14_adapting.ipynb
          - section: Loading
            contents:
              - internals/20_buffers.ipynb
              - internals/21_pool.ipynb
              - internals/22_handover.ipynb
              - internals/23_streams.ipynb
              - internals/24_sending.ipynb
              - internals/25_source.ipynb
              - internals/26_passes.ipynb
              - internals/27_deferring.ipynb
          - section: Samples
            contents:
              - internals/28_rows.ipynb
              - internals/29_randomness.ipynb
              - internals/30_layouts.ipynb
              - internals/31_readings.ipynb
              - internals/32_guessing.ipynb
              - internals/33_probing.ipynb
              - internals/34_metadata.ipynb
              - internals/35_cutting.ipynb
              - internals/36_joining.ipynb
              - internals/37_outputs.ipynb
              - internals/38_sizes.ipynb
              - internals/39_stacking.ipynb
          - section: Models and the step
            contents:
              - internals/40_masters.ipynb
              - internals/41_replicas.ipynb
              - internals/42_trial.ipynb
              - internals/43_scaling.ipynb
              - internals/44_groups.ipynb
              - internals/45_optimizers.ipynb
              - internals/46_reduction.ipynb
              - internals/47_updates.ipynb
              - internals/48_checkpoints.ipynb
          - section: Collecting
            contents:
              - internals/50_snapshots.ipynb
              - internals/51_replay.ipynb
              - internals/52_gathering.ipynb
              - internals/53_epochs.ipynb
          - internals/99_package.ipynb
