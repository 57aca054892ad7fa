"""The engine that maps work over blocks, and the probes that share its passes."""
