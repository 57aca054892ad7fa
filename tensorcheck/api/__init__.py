"""The functions that `import tensorcheck` offers. Import them from there."""
