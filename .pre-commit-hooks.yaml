- id: tensorcheck
  name: tensorcheck
  description: Fails if a tensor file holds NaN or Inf, or breaks the rules of tensorcheck.toml.
  entry: tensorcheck scan --staged
  language: python
  files: (?i)\.(npy|npz|safetensors|pt|pth|ckpt|gguf|keras|h5|hdf5|he5|h5ad|nc|nc4|mat|onnx|pt2|msgpack|zarr\.zip)$|\.zarr/|\.data-\d+-of-\d+$|pytorch_model.*\.bin$
  additional_dependencies: [zarr, scipy]
  require_serial: true
