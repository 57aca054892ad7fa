"""HDF5, and the formats made of it: Keras, netCDF-4, MATLAB 7.3, pandas and AnnData."""
