- id: tensorcheck
  name: tensorcheck
  description: Fails if a tensor file holds NaN or Inf, or breaks the rules of tensorcheck.toml.
  entry: tensorcheck scan --staged
  language: python
  files: (?i)\.(npy|npz|safetensors|pt|pth|pth?\.tar|ckpt|gguf|keras|h5|hdf5|he5|h5ad|loom|nc|nc4|mat|onnx|pt2|msgpack|zarr\.zip|parquet|arrow|feather|tiff?)$|\.zarr/|\.data-\d+-of-\d+$|(pytorch|adapter)_model.*\.bin$
  additional_dependencies: [zarr, scipy, gguf, pyarrow, tifffile, imagecodecs]
  require_serial: true
