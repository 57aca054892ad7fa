- id: tensorcheck
  name: tensorcheck
  description: Fails if a tensor file holds NaN or Inf, or breaks the rules of tensorcheck.toml.
  entry: tensorcheck scan
  language: python
  files: (?i)\.(npy|npz|safetensors|pt|pth|ckpt|gguf|keras|h5|hdf5|h5ad|nc|nc4)$|pytorch_model.*\.bin$
  require_serial: true
