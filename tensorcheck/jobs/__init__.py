"""What the commands do. Each job returns a Report and prints nothing."""
