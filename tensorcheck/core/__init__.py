"""What every layer shares: errors, dtypes, tensor descriptions and reports."""
